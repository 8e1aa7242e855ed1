# kubectl create secret generic s3 --from-literal AWS_ACCESS_KEY_ID=... --from-literal AWS_SECRET_ACCESS_KEY=...
# kubectl apply --filename samples/kubernetes/job.yaml
apiVersion: batch/v1
kind: Job
metadata:
  name: convert-v7
spec:
  backoffLimit: 5 # each retry keeps the finished files
  podFailurePolicy:
    rules:
      - action: FailJob # wrong usage or a refused input would fail again
        onExitCodes: { operator: In, values: [2, 3] }
  template:
    spec:
      restartPolicy: Never
      containers:
        - name: convert
          image: normalize-ckpt # as you pushed it to your registry
          args: ["s3://runs/step-500", "s3://models/v7", "--base", "s3://models/base", "--tp", "8"]
          env:
            - { name: AWS_REGION, value: us-east-1 }
          envFrom:
            - secretRef: { name: s3 }
          resources:
            requests: { cpu: 4, memory: 1Gi }
            limits: { cpu: 4, memory: 1Gi }
