from tests.cli.conftest import retoma as retoma
from tests.deadlines.conftest import fresh_stage as fresh_stage
from tests.security.conftest import guarded as guarded
from tests.web.conftest import http as http
