# No alert has paging severity: the monitored application does not depend on askwhy.
# about="model" is for the model's owners, and about="askwhy" for askwhy's operators.
# docs/operations.md has the runbook for each alert.
groups:
  - name: askwhy-model
    rules:
      - record: model:askwhy_watched:increase1h
        expr: |
          sum by (model) (
            increase(askwhy_trust_count{traffic="monitor", signal="question_reliance"}[1h]))
      - record: model_signal:askwhy_trust:mean1h
        expr: |
          sum by (model, signal) (increase(askwhy_trust_sum{traffic="monitor"}[1h]))
          / (sum by (model, signal) (increase(askwhy_trust_count{traffic="monitor"}[1h])) > 0)
      # The 7-day window, offset by 1 hour.
      - record: model:askwhy_watched:increase7d
        expr: |
          sum by (model) (
            increase(askwhy_trust_count{traffic="monitor", signal="question_reliance"}[7d] offset 1h))
      - record: model:askwhy_reliance:mean7d
        expr: |
          sum by (model) (
            increase(askwhy_trust_sum{traffic="monitor", signal="question_reliance"}[7d] offset 1h))
          / (model:askwhy_watched:increase7d > 0)

      # A signal from 0 to 1 has a standard deviation of at most 0.5, so the margin is at least four
      # standard errors of the difference. Its minimum is 0.1 at any sample count.
      - alert: AskwhyQuestionRelianceDropped
        expr: |
          model:askwhy_reliance:mean7d
            - on (model) model_signal:askwhy_trust:mean1h{signal="question_reliance"}
          > clamp_min(
            2 * sqrt(1 / model:askwhy_watched:increase1h + 1 / model:askwhy_watched:increase7d), 0.1)
        for: 15m
        labels: {severity: warning, about: model}
        annotations:
          summary: "{{ $labels.model }} relies less on the question than in the past week."
      # An absolute threshold, for a model whose historical reliance is also low.
      - alert: AskwhyModelIgnoresQuestion
        expr: |
          max by (model) (model_signal:askwhy_trust:mean1h{signal="same_as_baseline"}) > 0.9
          and model:askwhy_watched:increase1h >= 30
        for: 15m
        labels: {severity: warning, about: model}
        annotations:
          summary: "{{ $labels.model }} gives the same answers without the question."

      - record: model:askwhy_answers:increase1h
        expr: sum by (model) (increase(askwhy_answers_total[1h]))
      - record: model:askwhy_answers:increase7d
        expr: sum by (model) (increase(askwhy_answers_total[7d] offset 1h))
      - record: model:askwhy_unsupported:ratio1h
        expr: |
          sum by (model) (increase(askwhy_answers_total{supported="false"}[1h]))
          / (model:askwhy_answers:increase1h > 0)
      - record: model:askwhy_unsupported:ratio7d
        expr: |
          sum by (model) (
            increase(askwhy_answers_total{supported="false"}[7d] offset 1h))
          / (model:askwhy_answers:increase7d > 0)
      # The margin is that of AskwhyQuestionRelianceDropped. The absolute threshold covers a
      # retriever that was broken from the start, or has been for most of the week.
      - alert: AskwhyAnswersUnsupported
        expr: |
          model:askwhy_unsupported:ratio1h - model:askwhy_unsupported:ratio7d
          > clamp_min(
            2 * sqrt(1 / model:askwhy_answers:increase1h + 1 / model:askwhy_answers:increase7d), 0.1)
          or (model:askwhy_unsupported:ratio1h > 0.8 and model:askwhy_answers:increase1h >= 30)
        for: 15m
        labels: {severity: warning, about: model}
        annotations:
          summary: "The answers of {{ $labels.model }} have stopped resting on relevant documents."
          description: >-
            Check the retriever. For the request ids, run: kubectl -n askwhy logs --since=1h --tail=-1
            -l app.kubernetes.io/component=attribution | grep unsupported_answer

  - name: askwhy-service
    rules:
      - alert: AskwhyServiceDown
        expr: |
          count by (service) (up{job="askwhy"}) unless count by (service) (askwhy_serving == 1)
        for: 30m
        labels: {severity: warning, about: askwhy}
        annotations:
          summary: "No replica of {{ $labels.service }} is serving."
      # Such a pod is never scraped, so AskwhyServiceDown misses a service that has only those.
      - alert: AskwhyPodUnschedulable
        expr: max by (namespace, pod) (kube_pod_status_unschedulable{pod=~"askwhy-.*"}) == 1
        for: 15m
        labels: {severity: warning, about: askwhy}
        annotations:
          summary: "No node can run {{ $labels.pod }}."
      # Invalid input, failed authentication and client cancellation are not server errors.
      - alert: AskwhyCallsFailing
        expr: |
          (sum by (service) (
            increase(askwhy_requests_total{code=~"INTERNAL|UNKNOWN|UNAVAILABLE"}[15m])) >= 5)
          / sum by (service) (increase(askwhy_requests_total[15m])) > 0.05
        for: 30m
        labels: {severity: warning, about: askwhy}
        annotations:
          summary: "Over 5% of the calls to {{ $labels.service }} fail."
      - alert: AskwhyOverloaded
        expr: |
          (sum by (service) (
            increase(askwhy_requests_total{code=~"RESOURCE_EXHAUSTED|DEADLINE_EXCEEDED"}[15m])) >= 5)
          / sum by (service) (increase(askwhy_requests_total[15m])) > 0.1
        for: 1h
        labels: {severity: info, about: askwhy}
        annotations:
          summary: "Over 10% of the calls to {{ $labels.service }} are refused or time out."
      - alert: AskwhyCacheFailing
        expr: sum by (service) (increase(askwhy_cache_errors_total[15m])) >= 5
        for: 1h
        labels: {severity: info, about: askwhy}
        annotations:
          summary: "{{ $labels.service }} cannot use Redis, and computes every explanation."
      - alert: AskwhyNotConverging
        expr: |
          (sum by (model) (increase(askwhy_integrals_total{converged="false"}[1h])) >= 10)
          / sum by (model) (increase(askwhy_integrals_total[1h])) > 0.1
        for: 1h
        labels: {severity: info, about: askwhy}
        annotations:
          summary: "Over 10% of the explanations of {{ $labels.model }} miss their tolerance."
      # Client.watch never raises, so a wrong address or token appears only as missing traffic.
      - alert: AskwhyWatchStopped
        expr: |
          (model:askwhy_watched:increase7d >= 100 or model:askwhy_answers:increase7d >= 100)
          unless (model:askwhy_watched:increase1h > 0 or model:askwhy_answers:increase1h > 0)
        for: 12h
        labels: {severity: info, about: askwhy}
        annotations:
          summary: "No watched question has reached {{ $labels.model }} for half a day."
