# Gateway replicas in front of the pods labelled `app: vllm`. They share nothing.
# It needs the image from deploy/Dockerfile, and a Secret `paceline` with an `api-key`.
apiVersion: v1
kind: ConfigMap
metadata:
  name: paceline
data:
  paceline.toml: |
    listen = "0.0.0.0:8080"
    api_keys = [{ env = "API_KEY" }]
    threads = 1

    [timeouts]
    drain = "10m"

    [models.my-model]
    policy = "prefix"

    [backends.vllm]
    url = "http://vllm-pods:8000"
    discover = true
    model = "my-model"
---
# Headless, so that its name resolves to each ready pod.
apiVersion: v1
kind: Service
metadata:
  name: vllm-pods
spec:
  clusterIP: None
  selector: { app: vllm }
  ports: [{ name: http, port: 8000 }]
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: paceline
spec:
  replicas: 2
  selector:
    matchLabels: { app: paceline }
  template:
    metadata:
      labels: { app: paceline }
    spec:
      # Or the Service below would set PACELINE_* variables of its own.
      enableServiceLinks: false
      # The pause, then the drain.
      terminationGracePeriodSeconds: 610
      securityContext: { runAsNonRoot: true }
      containers:
        - name: gateway
          image: paceline
          args: [serve, -c, /etc/paceline/paceline.toml, --log-format, json]
          env:
            - name: API_KEY
              valueFrom:
                secretKeyRef: { name: paceline, key: api-key }
          ports: [{ name: http, containerPort: 8080 }]
          livenessProbe:
            httpGet: { path: /health, port: http }
          readinessProbe:
            httpGet: { path: /ready, port: http }
            periodSeconds: 2
          lifecycle:
            # New connections keep coming until the Service has noticed that the pod is going.
            preStop:
              exec: { command: [sleep, "5"] }
          resources:
            requests: { cpu: "1", memory: 256Mi }
          securityContext: { readOnlyRootFilesystem: true, allowPrivilegeEscalation: false }
          volumeMounts: [{ name: config, mountPath: /etc/paceline }]
      volumes:
        - name: config
          configMap: { name: paceline }
---
apiVersion: v1
kind: Service
metadata:
  name: paceline
spec:
  selector: { app: paceline }
  ports: [{ name: http, port: 8080 }]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: paceline
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app: paceline }
