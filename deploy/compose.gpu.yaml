services:
  knowsteer:
    build: {context: .., dockerfile: deploy/gpu.Dockerfile}
    shm_size: 8gb
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}
