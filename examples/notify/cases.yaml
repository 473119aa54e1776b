x-web: &web
  apiVersion: apps/v1
  kind: Deployment
  metadata: {namespace: prod, name: web}
  spec:
    replicas: 2
    template:
      spec:
        containers:
          - {name: web, image: "web:1.0"}

cases:
  - name: a new image is announced
    old: *web
    patch:
      spec: {template: {spec: {containers: [{name: web, image: "web:1.1"}]}}}
    expect:
      - handler: chat
        sends:
          body: {text: "prod/web now runs web:1.1 (was web:1.0)"}

  - name: scaling is not
    old: *web
    patch:
      spec: {replicas: 5}
    expect: []

  - name: nor is a new Deployment, or its end
    steps:
      - object: *web
        expect: []
      - type: deleted
        expect: []
