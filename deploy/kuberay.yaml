# plait's replicas as a KubeRay service, each on one GPU. docs/replicas.md explains it.
# It needs the image of this repository's Dockerfile, and a secret:
#   kubectl create secret generic plait --from-literal=PLAIT_API_KEY=...
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: plait
spec:
  serveConfigV2: |
    applications:
      - name: plait
        import_path: plait.cluster.serve:build
        route_prefix: /
        args:
          model: Qwen/Qwen3-8B
          max-model-len: 32K
          tp-size: 1
          drain-timeout: 1800  # a stream that outlasts this is cut when its replica is scaled down or updated
        deployments:
          - name: replica
            autoscaling_config:
              min_replicas: 1
              max_replicas: 4
              target_ongoing_requests: 64
  rayClusterConfig:
    enableInTreeAutoscaling: true
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"  # no replica runs here
      template:
        spec:
          containers:
            - name: head
              image: plait:latest
              env:  # or a frozen replica would keep its GPU for all of drain-timeout
                - {name: RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS, value: "1"}
              envFrom:
                - secretRef: {name: plait}
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}  # KubeRay deploys the application through it
                - {name: serve, containerPort: 8000}
              resources:
                limits: {cpu: "4", memory: 8Gi}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 1
        minReplicas: 1
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            terminationGracePeriodSeconds: 1860  # longer than drain-timeout
            containers:
              - name: worker
                image: plait:latest
                envFrom:
                  - secretRef: {name: plait}
                resources:
                  limits: {cpu: "8", memory: 32Gi, nvidia.com/gpu: "1"}  # as many GPUs as tp-size
