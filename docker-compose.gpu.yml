# docker compose -f docker-compose.yml -f docker-compose.gpu.yml up --build --wait
x-image: &image
  image: sluice:gpu

# The same card for both: cache_transfer maps the worker's pool over CUDA IPC.
x-card: &card
  <<: *image
  environment: {SLUICE_DEVICE: cuda}
  ulimits: {memlock: -1}
  deploy:
    resources:
      reservations:
        devices:
          - {driver: nvidia, device_ids: ["${GPU:-0}"], capabilities: [gpu]}

services:
  secrets:
    <<: *image
    build:
      target: gpu
      args: {RUNTIME: "${GPU_RUNTIME:-paddle}"}  # names a file requirements/gpu-*.txt
  gateway: *image
  replica: *image
  scheduler: *image
  worker: *card
  cache_transfer: *card
