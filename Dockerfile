# Serves the model folder that is mounted at /repository. See docs/shipping.md.
# Only the wheel leaves the first stage, so no layer of the image holds anything else that lies in the clone.
FROM python:3.11-slim AS build
COPY . /source
RUN pip wheel --no-cache-dir --no-deps --wheel-dir /wheel /source && cp /source/constraints.txt /wheel

FROM python:3.11-slim
COPY --from=build /wheel /wheel
RUN pip install --no-cache-dir -c /wheel/constraints.txt "$(ls /wheel/*.whl)[heic]" && useradd --create-home captioner
USER captioner
EXPOSE 8000
ENTRYPOINT ["captioner", "serve", "--model", "/repository", "--host", "0.0.0.0", "--port", "8000"]
