groups:
  - name: knowsteer
    rules:
      - alert: KnowsteerDown
        expr: up{job="knowsteer"} == 0
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.instance }} does not answer."}
      - alert: KnowsteerErrors
        expr: >
          sum by (instance) (rate(knowsteer_requests_total{status=~"5.."}[5m]))
          / sum by (instance) (rate(knowsteer_requests_total[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "Over 1% of the requests to {{ $labels.instance }} fail."}
      - alert: KnowsteerQueueNearlyFull
        expr: knowsteer_in_flight / knowsteer_max_queue > 0.8
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} is close to answering 429. Add a replica."}
      - alert: KnowsteerBankNearlyFull
        expr: knowsteer_slots_in_use / knowsteer_slots > 0.9
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "Steered requests wait for room on {{ $labels.instance }}."}
      - alert: KnowsteerSlowKnowledgeCheck
        expr: >
          histogram_quantile(0.95, sum by (le)
          (rate(knowsteer_request_seconds_bucket{route="/v1/knowledge"}[5m]))) > 5
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "One knowledge check in twenty takes over 5 seconds."}
      - alert: KnowsteerGuardFiresOften
        expr: >
          (sum(rate(knowsteer_answer_guard_total{outcome!~"passed|not_judged"}[30m]))
          + sum(rate(knowsteer_guard_total{triggered="true"}[30m])))
          / (sum(rate(knowsteer_answer_guard_total[30m])) + sum(rate(knowsteer_guard_total[30m]))) > 0.5
        for: 30m
        labels: {severity: warning}
        annotations: {summary: "The guard fires on most requests. Run `knowsteer eval detect`."}
      - alert: KnowsteerGuardJudgesLittle
        expr: >
          sum(rate(knowsteer_answer_guard_total{outcome="not_judged"}[30m]))
          / sum(rate(knowsteer_answer_guard_total[30m])) > 0.75
        for: 30m
        labels: {severity: warning}
        annotations: {summary: "Most answers leave without being judged. Send `documents`, or serve with `--grounded`."}
      - alert: KnowsteerVerdictLogLosesLines
        expr: increase(knowsteer_verdict_log_lost_lines_total[10m]) > 0
        labels: {severity: warning}
        annotations: {summary: "The disk of the verdict log on {{ $labels.instance }} is full or too slow."}
      - alert: KnowsteerGuardCannotRead
        expr: sum by (instance) (rate(knowsteer_guard_unreadable_total[10m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "The guard keeps firing for want of a reading. The model may be overflowing."}
      - alert: KnowsteerRiskHasDrifted
        expr: >
          abs(sum(rate(knowsteer_score_sum{score="risk"}[1h]))
          / sum(rate(knowsteer_score_count{score="risk"}[1h]))
          - sum(rate(knowsteer_score_sum{score="risk"}[1d] offset 1h))
          / sum(rate(knowsteer_score_count{score="risk"}[1d] offset 1h))) > 0.15
        for: 1h
        labels: {severity: info}
        annotations: {summary: "The mean risk is far from the last day's."}
