# Two pods of 8 GPUs as one job. They share nothing but a bucket; see docs/buckets.md.
# Set the image, the last four arguments and the disk's size, and give the bucket's keys:
#   kubectl create secret generic bucket --from-env-file=bucket.env
apiVersion: v1
kind: Service
metadata:
  name: recognition
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    job-name: recognition
---
apiVersion: batch/v1
kind: Job
metadata:
  name: recognition
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  # Counted for each pod, so that the wait for a new one doubles at each stop, and not quadruples.
  backoffLimitPerIndex: 10
  maxFailedIndexes: 0
  # A pod is replaced only once it has saved and gone. Being pre-empted is not a failure.
  podReplacementPolicy: Failed
  podFailurePolicy:
    rules:
      - action: Ignore
        onPodConditions:
          - type: DisruptionTarget
      # 76: it saved, as another pod was pre-empted. A pod that never answers gives 75, which counts.
      - action: Ignore
        onExitCodes: {containerName: trainer, operator: In, values: [76]}
      # 2: bad input, which no retry mends. 130: W&B's Stop button.
      - action: FailJob
        onExitCodes: {containerName: trainer, operator: In, values: [2, 130]}
  template:
    spec:
      subdomain: recognition
      restartPolicy: Never
      terminationGracePeriodSeconds: 180
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
      containers:
        - name: trainer
          image: recognition
          args:
            - --nnodes=2
            - --nproc-per-node=auto
            - --max-restarts=3
            - --rdzv-backend=c10d
            # The first pod finds its full name in its own /etc/hosts, before DNS knows it.
            - --rdzv-endpoint=recognition-0.recognition.$(NAMESPACE).svc.cluster.local:29400
            - --rdzv-id=recognition
            # A pod outwaits the other's back-off, which is ten minutes at most.
            - --rdzv-conf=read_timeout=900,join_timeout=900
            - --saved-status=76
            - -m
            - recognition.train
            - experiment=ms1mv3_r50
            - data.root=s3://faces/ms1mv3
            - eval.sets=[s3://faces/ms1mv3/lfw.bin]
            - output_dir=s3://faces/runs/ms1mv3_r50
          # AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, and AWS_DEFAULT_REGION or AWS_ENDPOINT_URL.
          envFrom:
            - secretRef: {name: bucket}
          env:
            - name: NAMESPACE
              valueFrom:
                fieldRef: {fieldPath: metadata.namespace}
            - {name: NCCL_SOCKET_IFNAME, value: eth0}
            - {name: GLOO_SOCKET_IFNAME, value: eth0}
            - name: WANDB_API_KEY
              valueFrom:
                secretKeyRef: {name: wandb, key: api-key, optional: true}
          resources:
            requests: {cpu: "64", memory: 256Gi, ephemeral-storage: 100Gi}
            limits:
              memory: 256Gi
              nvidia.com/gpu: 8
          volumeMounts:
            - {name: local-disk, mountPath: /home/trainer/.cache}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        # It holds a copy of the set, and this pod's part of a checkpoint until that is uploaded.
        - name: local-disk
          emptyDir: {}
        - name: shared-memory
          emptyDir: {medium: Memory, sizeLimit: 16Gi}
