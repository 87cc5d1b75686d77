# One image for servers and workers. Build it from the repository's root:
#   docker build -f deploy/Dockerfile -t retoma:0.2.0 .

FROM python:3.13-slim AS build
WORKDIR /src
RUN python -m venv /opt/retoma
COPY pyproject.toml constraints.txt README.md ./
COPY migrations migrations
COPY worker_sdk worker_sdk
COPY server server
RUN /opt/retoma/bin/pip install --no-cache-dir --constraint constraints.txt ".[encryption]"

FROM python:3.13-slim
COPY --from=build /opt/retoma /opt/retoma
WORKDIR /app
COPY deploy/healthcheck.py ./
COPY examples examples
ENV PATH=/opt/retoma/bin:$PATH PYTHONUNBUFFERED=1 RETOMA_HOST=0.0.0.0
# A number, so that Kubernetes can tell that it is not root.
USER 10001:10001
EXPOSE 7466 7467
ENTRYPOINT ["retoma"]
CMD ["server"]
