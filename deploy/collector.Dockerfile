# The collector's own image holds no program that could ask for its health.
FROM otel/opentelemetry-collector:0.136.0
COPY --from=busybox:1.37.0-musl /bin/wget /wget
USER 10001:10001
