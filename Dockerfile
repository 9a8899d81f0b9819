FROM python:3.11-slim AS build
COPY . /source
# --build-arg EXTRAS='[encoders]' adds torch and transformers.
ARG EXTRAS=""
RUN python -m venv /opt/nearvote && /opt/nearvote/bin/pip install --no-cache-dir "/source${EXTRAS}"

FROM python:3.11-slim
COPY --from=build /opt/nearvote /opt/nearvote
# Kernels are compiled for the processor on the first start, and kept in the home folder.
RUN useradd --uid 10001 --create-home nearvote
ENV PATH=/opt/nearvote/bin:$PATH \
    NUMBA_CACHE_DIR=/home/nearvote/kernels \
    NEARVOTE_SERVE_HOST=0.0.0.0
USER 10001
EXPOSE 50051
ENTRYPOINT ["nearvote"]
CMD ["serve", "/index"]
