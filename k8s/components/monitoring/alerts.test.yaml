# promtool test rules k8s/components/monitoring/alerts.test.yaml
# Each case lists every alert that fires at a given time.
rule_files: [alerts.yaml]
evaluation_interval: 5m
tests:
  - name: reliance falls from 0.9 to 0.6 after six hours, for one model of two
    interval: 5m
    input_series:
      - series: askwhy_trust_count{model="a", traffic="monitor", signal="question_reliance"}
        values: 0+50x120
      - series: askwhy_trust_sum{model="a", traffic="monitor", signal="question_reliance"}
        values: 0+45x72 3270+30x47
      - series: askwhy_trust_count{model="b", traffic="monitor", signal="question_reliance"}
        values: 0+50x120
      - series: askwhy_trust_sum{model="b", traffic="monitor", signal="question_reliance"}
        values: 0+45x120
    promql_expr_test:
      - expr: &firing count by (alertname, model, service, pod) (ALERTS{alertstate="firing"})
        eval_time: 6h
        exp_samples: []
      - expr: *firing
        eval_time: 7h30m
        exp_samples:
          - {labels: '{alertname="AskwhyQuestionRelianceDropped", model="a"}', value: 1}

  - name: a bad quarter of an hour, a small drop and a rise are let pass
    interval: 5m
    input_series:
      - series: askwhy_trust_count{model="blip", traffic="monitor", signal="question_reliance"}
        values: 0+50x120
      - series: askwhy_trust_sum{model="blip", traffic="monitor", signal="question_reliance"}
        values: 0+45x72 3270+30x2 3375+45x44
      - series: askwhy_trust_count{model="small", traffic="monitor", signal="question_reliance"}
        values: 0+5000x120
      - series: askwhy_trust_sum{model="small", traffic="monitor", signal="question_reliance"}
        values: 0+4500x72 328200+4200x47
      - series: askwhy_trust_count{model="rise", traffic="monitor", signal="question_reliance"}
        values: 0+50x120
      - series: askwhy_trust_sum{model="rise", traffic="monitor", signal="question_reliance"}
        values: 0+25x72 1845+45x47
    promql_expr_test:
      - expr: *firing
        eval_time: 6h45m
        exp_samples: []
      - expr: *firing
        eval_time: 7h30m
        exp_samples: []

  - name: at twelve questions an hour, only a collapse counts
    interval: 5m
    input_series:
      - series: askwhy_trust_count{model="dip", traffic="monitor", signal="question_reliance"}
        values: 0+1x120
      - series: askwhy_trust_sum{model="dip", traffic="monitor", signal="question_reliance"}
        values: 0+0.9x72 65.4+0.6x47
      - series: askwhy_trust_count{model="collapse", traffic="monitor", signal="question_reliance"}
        values: 0+1x120
      - series: askwhy_trust_sum{model="collapse", traffic="monitor", signal="question_reliance"}
        values: 0+0.9x72 64.8+0x47
    promql_expr_test:
      - expr: *firing
        eval_time: 7h15m
        exp_samples:
          - {labels: '{alertname="AskwhyQuestionRelianceDropped", model="collapse"}', value: 1}

  - name: audits and people's own questions do not count
    interval: 5m
    input_series:
      - series: askwhy_trust_count{model="a", traffic="monitor", signal="question_reliance"}
        values: 0+50x120
      - series: askwhy_trust_sum{model="a", traffic="monitor", signal="question_reliance"}
        values: 0+45x120
      - series: askwhy_trust_count{model="a", traffic="audit", signal="question_reliance"}
        values: 0+0x72 900+900x47
      - series: askwhy_trust_sum{model="a", traffic="audit", signal="question_reliance"}
        values: 0+0x120
      - series: askwhy_trust_count{model="a", traffic="interactive", signal="question_reliance"}
        values: 0+0x72 900+900x47
      - series: askwhy_trust_sum{model="a", traffic="interactive", signal="question_reliance"}
        values: 0+0x120
    promql_expr_test:
      - expr: *firing
        eval_time: 7h30m
        exp_samples: []

  - name: a replaced pod is no change
    interval: 5m
    input_series:
      - series: askwhy_trust_count{model="a", traffic="monitor", signal="question_reliance", pod="old"}
        values: 0+50x72 stale
      - series: askwhy_trust_sum{model="a", traffic="monitor", signal="question_reliance", pod="old"}
        values: 0+45x72 stale
      - series: askwhy_trust_count{model="a", traffic="monitor", signal="question_reliance", pod="new"}
        values: _x72 0+50x47
      - series: askwhy_trust_sum{model="a", traffic="monitor", signal="question_reliance", pod="new"}
        values: _x72 0+45x47
    promql_expr_test:
      - expr: *firing
        eval_time: 6h30m
        exp_samples: []
      - expr: *firing
        eval_time: 7h30m
        exp_samples: []

  - name: a model that never read the question
    interval: 5m
    input_series:
      - series: askwhy_trust_count{model="deaf", traffic="monitor", signal="question_reliance"}
        values: 0+5x24
      - series: askwhy_trust_count{model="deaf", traffic="monitor", signal="same_as_baseline"}
        values: 0+5x24
      - series: askwhy_trust_sum{model="deaf", traffic="monitor", signal="same_as_baseline"}
        values: 0+5x24
      - series: askwhy_trust_count{model="rare", traffic="monitor", signal="question_reliance"}
        values: 0+1x24
      - series: askwhy_trust_count{model="rare", traffic="monitor", signal="same_as_baseline"}
        values: 0+1x24
      - series: askwhy_trust_sum{model="rare", traffic="monitor", signal="same_as_baseline"}
        values: 0+1x24
    promql_expr_test:
      - expr: *firing
        eval_time: 15m
        exp_samples: []
      - expr: *firing
        eval_time: 1h30m
        exp_samples:
          - {labels: '{alertname="AskwhyModelIgnoresQuestion", model="deaf"}', value: 1}

  - name: a service is down only when no replica serves, for longer than a model takes to load
    interval: 5m
    input_series:
      - series: up{job="askwhy", service="attack", pod="a"}
        values: 0x12
      - series: up{job="askwhy", service="attack", pod="b"}
        values: 1x12
      - series: askwhy_serving{service="attack", pod="b"}
        values: 1x12
      - series: up{job="askwhy", service="model-slow"}
        values: 1x12
      - series: askwhy_serving{service="model-slow"}
        values: 0x4 1x7
      - series: up{job="askwhy", service="model-broken"}
        values: 0x12
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples: []
      - expr: *firing
        eval_time: 45m
        exp_samples:
          - {labels: '{alertname="AskwhyServiceDown", service="model-broken"}', value: 1}

  - name: a pod is unschedulable for longer than a node takes to join
    interval: 5m
    input_series:
      - series: kube_pod_status_unschedulable{namespace="askwhy", pod="askwhy-model-blip-a"}
        values: 1x12
      - series: kube_pod_status_unschedulable{namespace="askwhy", pod="askwhy-attack-a"}
        values: 1 1 stale
      - series: kube_pod_status_unschedulable{namespace="shop", pod="checkout-a"}
        values: 1x12
    promql_expr_test:
      - expr: *firing
        eval_time: 10m
        exp_samples: []
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - labels: '{alertname="AskwhyPodUnschedulable", pod="askwhy-model-blip-a"}'
            value: 1

  - name: failures count, and the caller's mistakes do not
    interval: 5m
    input_series:
      - series: askwhy_requests_total{service="attack", code="OK"}
        values: 0+100x24
      - series: askwhy_requests_total{service="attack", code="UNAVAILABLE"}
        values: 0+10x24
      - series: askwhy_requests_total{service="attribution", code="INVALID_ARGUMENT"}
        values: 0+100x24
      - series: askwhy_requests_total{service="attribution", code="UNAUTHENTICATED"}
        values: 0+100x24
      - series: askwhy_requests_total{service="model-idle", code="INTERNAL"}
        values: 0+1x24
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples: []
      - expr: *firing
        eval_time: 1h
        exp_samples:
          - {labels: '{alertname="AskwhyCallsFailing", service="attack"}', value: 1}

  - name: lasting overload, Redis failures and unconverged integrals
    interval: 5m
    input_series:
      - series: askwhy_requests_total{service="attribution", code="OK"}
        values: 0+100x24
      - series: askwhy_requests_total{service="attribution", code="RESOURCE_EXHAUSTED"}
        values: 0+50x24
      - series: askwhy_cache_errors_total{service="attribution"}
        values: 0+20x24
      - series: askwhy_integrals_total{model="a", converged="true"}
        values: 0+40x24
      - series: askwhy_integrals_total{model="a", converged="false"}
        values: 0+10x24
    promql_expr_test:
      - expr: *firing
        eval_time: 45m
        exp_samples: []
      - expr: *firing
        eval_time: 1h30m
        exp_samples:
          - {labels: '{alertname="AskwhyOverloaded", service="attribution"}', value: 1}
          - {labels: '{alertname="AskwhyCacheFailing", service="attribution"}', value: 1}
          - {labels: '{alertname="AskwhyNotConverging", model="a"}', value: 1}

  - name: a quiet night is not a product that stopped watching
    interval: 5m
    input_series:
      - series: askwhy_trust_count{model="a", traffic="monitor", signal="question_reliance"}
        values: 0+50x12 600x180
      - series: askwhy_trust_sum{model="a", traffic="monitor", signal="question_reliance"}
        values: 0+45x12 540x180
    promql_expr_test:
      - expr: *firing
        eval_time: 11h
        exp_samples: []
      - expr: *firing
        eval_time: 15h
        exp_samples:
          - {labels: '{alertname="AskwhyWatchStopped", model="a"}', value: 1}

  - name: the unsupported share rises from 0.2 to 0.6, to 0.26, and for 10 minutes
    interval: 5m
    input_series:
      - series: askwhy_answers_total{model="broken", supported="false"}
        values: 0+10x72 750+30x47
      - series: askwhy_answers_total{model="broken", supported="true"}
        values: 0+40x72 2900+20x47
      - series: askwhy_answers_total{model="small", supported="false"}
        values: 0+1000x72 73300+1300x47
      - series: askwhy_answers_total{model="small", supported="true"}
        values: 0+4000x72 291700+3700x47
      - series: askwhy_answers_total{model="brief", supported="false"}
        values: 0+10x72 750+30x1 790+10x45
      - series: askwhy_answers_total{model="brief", supported="true"}
        values: 0+40x72 2900+20x1 2960+40x45
    promql_expr_test:
      - expr: *firing
        eval_time: 6h
        exp_samples: []
      - expr: *firing
        eval_time: 7h
        exp_samples: &broken
          - {labels: '{alertname="AskwhyAnswersUnsupported", model="broken"}', value: 1}

  - name: a retriever that never worked fires without history, unless there are few answers
    interval: 5m
    input_series:
      - series: askwhy_answers_total{model="broken", supported="false"}
        values: 0+9x24
      - series: askwhy_answers_total{model="broken", supported="true"}
        values: 0+1x24
      - series: askwhy_answers_total{model="quiet", supported="false"}
        values: 0+1x24
      - series: askwhy_answers_total{model="quiet", supported="true"}
        values: 0+0x24
    promql_expr_test:
      - expr: *firing
        eval_time: 55m
        exp_samples: *broken

  - name: watching only the context counts as watching
    interval: 5m
    input_series:
      - series: askwhy_answers_total{model="a", supported="false"}
        values: 0+0x192
      - series: askwhy_answers_total{model="a", supported="true"}
        values: 0+50x12 600x180
    promql_expr_test:
      - expr: *firing
        eval_time: 15h
        exp_samples:
          - {labels: '{alertname="AskwhyWatchStopped", model="a"}', value: 1}
