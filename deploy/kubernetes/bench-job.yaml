# One bench run from four pods. It needs a ReadWriteMany claim `paceline-runs`, and a start time:
#   START_AT=$(($(date +%s) + 120)) envsubst '$START_AT' < bench-job.yaml | kubectl create -f -
apiVersion: batch/v1
kind: Job
metadata:
  name: paceline-bench-${START_AT}
spec:
  completionMode: Indexed
  completions: 4
  parallelism: 4
  # A shard that started again would be out of step.
  backoffLimit: 0
  template:
    spec:
      restartPolicy: Never
      enableServiceLinks: false
      securityContext: { runAsNonRoot: true, fsGroup: 10001 }
      containers:
        - name: bench
          image: paceline
          args:
            - bench
            - --backend=vllm=http://vllm:8000
            - --backend=sglang=http://sglang:8000
            - --rate=200
            - --duration=30s
            - --start-at=${START_AT}
            - --turn-every=45s
            - --out=/runs/${START_AT}
          env:
            # The same as `completions`.
            - { name: PACELINE_SHARDS, value: "4" }
          resources:
            requests: { cpu: "1", memory: 256Mi }
          volumeMounts: [{ name: runs, mountPath: /runs }]
      volumes:
        - name: runs
          persistentVolumeClaim: { claimName: paceline-runs }
