# Two pods of 8 GPUs as one job. Set the image, the volume claims and the last three arguments.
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
  backoffLimit: 20
  # A pod is replaced only once it has saved and gone. Being pre-empted is not a failure.
  podReplacementPolicy: Failed
  podFailurePolicy:
    rules:
      - action: Ignore
        onPodConditions:
          - type: DisruptionTarget
      # 75: another pod has stopped, or is not there yet. 2: bad input, which no retry mends.
      - action: Ignore
        onExitCodes: {containerName: trainer, operator: In, values: [75]}
      - action: FailJob
        onExitCodes: {containerName: trainer, operator: In, values: [2]}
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
            - -m
            - recognition.train
            - experiment=ms1mv3_r50
            - data.root=/data/ms1mv3
            - eval.sets=[/data/ms1mv3/lfw.bin]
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
            requests: {cpu: "64", memory: 256Gi}
            limits:
              memory: 256Gi
              nvidia.com/gpu: 8
          volumeMounts:
            - {name: data, mountPath: /data, readOnly: true}
            - {name: runs, mountPath: /home/trainer/runs}
            - {name: runs, mountPath: /home/trainer/.cache, subPath: .cache} # for the data's index
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - name: data
          persistentVolumeClaim: {claimName: faces, readOnly: true}
        - name: runs # It must be ReadWriteMany.
          persistentVolumeClaim: {claimName: runs}
        - name: shared-memory
          emptyDir: {medium: Memory, sizeLimit: 16Gi}
