from tests.features.deadlines.conftest import fresh_stage as fresh_stage
from tests.features.security.conftest import guarded as guarded
from tests.surfaces.cli.conftest import retoma as retoma
from tests.surfaces.web.conftest import http as http
