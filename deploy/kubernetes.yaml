# Push the GPU image to your registry, and name it below. Then:
#   kubectl create secret generic knowsteer --from-literal=api-key=... [--from-literal=hf-token=...]
#   kubectl apply -f deploy/kubernetes.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: knowsteer
spec:
  replicas: 3
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1} # A surge would need a spare GPU.
  progressDeadlineSeconds: 1200
  selector:
    matchLabels: {app: knowsteer}
  template:
    metadata:
      labels: {app: knowsteer}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8000"}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 140 # The pause below, and 120 to drain.
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: knowsteer}
      containers:
        - name: knowsteer
          image: knowsteer:gpu
          args: [HuggingFaceTB/SmolLM2-360M-Instruct]
          env:
            - name: KNOWSTEER_API_KEY
              valueFrom:
                secretKeyRef: {name: knowsteer, key: api-key}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: knowsteer, key: hf-token, optional: true}
          ports:
            - {name: http, containerPort: 8000}
          startupProbe: # A first start downloads and compiles.
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            failureThreshold: 90
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 15
            timeoutSeconds: 10
          lifecycle:
            preStop: # Until the Service has stopped sending requests here.
              exec: {command: [sleep, "10"]}
          resources:
            requests: {cpu: "4", memory: 16Gi}
            limits: {memory: 32Gi, nvidia.com/gpu: 1}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: cache, mountPath: /home/knowsteer/.cache}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: cache, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 8Gi}}
---
apiVersion: v1
kind: Service
metadata:
  name: knowsteer
spec:
  selector: {app: knowsteer}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: knowsteer
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: knowsteer}
