# For promtool test rules. Each alert is quiet at the first time, and fires at the second. The job b is healthy.
rule_files: [alerts.yml]
tests:
  - name: DeadLetters
    interval: 1m
    input_series:
      - { series: 'millrace_dead_letters{job="a",consumer="c"}', values: 1 4 }
      - { series: 'millrace_unhandled_messages{job="a",consumer="c"}', values: 1 1 }
      - { series: 'millrace_dead_letters{job="b",consumer="c"}', values: 0 0 }
      - { series: 'millrace_unhandled_messages{job="b",consumer="c"}', values: 0 0 }
    alert_rule_test:
      - { alertname: DeadLetters, eval_time: 0m }
      - alertname: DeadLetters
        eval_time: 1m
        exp_alerts:
          - exp_labels: { job: a, consumer: c, severity: ticket }
            exp_annotations: { summary: "c has parked 3 messages" }

  - name: UnhandledType
    interval: 1m
    input_series:
      - { series: 'millrace_unhandled_messages{job="a",consumer="c"}', values: 0 2 }
    alert_rule_test:
      - { alertname: UnhandledType, eval_time: 0m }
      - alertname: UnhandledType
        eval_time: 1m
        exp_alerts:
          - exp_labels: { job: a, consumer: c, severity: ticket }
            exp_annotations: { summary: "c has parked 2 messages of a type that nobody has decided about" }

  - name: OutboxStuck
    interval: 1m
    input_series:
      - { series: 'millrace_outbox_oldest_seconds{job="a"}', values: 0+60x5 }
    alert_rule_test:
      - { alertname: OutboxStuck, eval_time: 3m }
      - alertname: OutboxStuck
        eval_time: 4m
        exp_alerts:
          - exp_labels: { job: a, severity: page }
            exp_annotations: { summary: "An event has been unsent for 4m 0s" }

  - name: BacklogGrowing
    interval: 1m
    input_series:
      - { series: 'millrace_backlog_messages{job="a",consumer="c"}', values: 2000+10x20 }
      - { series: 'millrace_backlog_messages{job="b",consumer="c"}', values: 9000-100x20 }
    alert_rule_test:
      - { alertname: BacklogGrowing, eval_time: 9m }
      - alertname: BacklogGrowing
        eval_time: 15m
        exp_alerts:
          - exp_labels: { job: a, consumer: c, severity: page }
            exp_annotations: { summary: "c is 2150 messages behind, and not catching up" }

  - name: ConsumerStalled
    interval: 1m
    input_series:
      - { series: 'millrace_consumer_problem{job="a",consumer="c"}', values: 1x10 }
      - { series: 'millrace_consumer_problem{job="b",consumer="c"}', values: 1 1 0 1x7 }
    alert_rule_test:
      - { alertname: ConsumerStalled, eval_time: 4m }
      - alertname: ConsumerStalled
        eval_time: 5m
        exp_alerts:
          - exp_labels: { job: a, consumer: c, severity: page }
            exp_annotations: { summary: "c makes no progress; status says why" }

  - name: WaitingTooLong
    interval: 1m
    input_series:
      - { series: 'millrace_waiting_oldest_seconds{job="a",consumer="c"}', values: 86400 86460 }
    alert_rule_test:
      - { alertname: WaitingTooLong, eval_time: 0m }
      - alertname: WaitingTooLong
        eval_time: 1m
        exp_alerts:
          - exp_labels: { job: a, consumer: c, severity: ticket }
            exp_annotations: { summary: "c has messages waiting for too long, or too many" }

  - name: TimersLate
    interval: 1m
    input_series:
      - { series: 'millrace_timers_overdue_seconds{job="a"}', values: 0+60x5 }
    alert_rule_test:
      - { alertname: TimersLate, eval_time: 3m }
      - alertname: TimersLate
        eval_time: 4m
        exp_alerts:
          - exp_labels: { job: a, severity: page }
            exp_annotations: { summary: "A timer is 4m 0s late" }

  - name: MessagesLost
    interval: 1m
    input_series:
      - { series: 'millrace_lost_messages{job="a",consumer="c"}', values: 0 7 }
    alert_rule_test:
      - { alertname: MessagesLost, eval_time: 0m }
      - alertname: MessagesLost
        eval_time: 1m
        exp_alerts:
          - exp_labels: { job: a, consumer: c, severity: page }
            exp_annotations: { summary: "The broker dropped at least 7 messages that c had not read" }

  - name: ConsumerWaiting
    interval: 1m
    input_series:
      - { series: 'millrace_messages_total{job="a",consumer="c",outcome="waited"}', values: 0+5x20 }
      - { series: 'millrace_messages_total{job="b",consumer="c",outcome="applied"}', values: 0+5x20 }
    alert_rule_test:
      - { alertname: ConsumerWaiting, eval_time: 9m }
      - alertname: ConsumerWaiting
        eval_time: 12m
        exp_alerts:
          - exp_labels: { job: a, consumer: c, severity: page }
            exp_annotations: { summary: "c keeps meeting an outage or a lock" }

  - name: RequestsFailing
    interval: 1m
    input_series:
      - { series: 'millrace_http_requests_total{job="a",route="GET /x",status="503"}', values: 0+10x10 }
      - { series: 'millrace_http_requests_total{job="a",route="GET /x",status="200"}', values: 0+90x10 }
      - { series: 'millrace_http_requests_total{job="a",route="GET /y",status="404"}', values: 0+90x10 }
    alert_rule_test:
      - { alertname: RequestsFailing, eval_time: 4m }
      - alertname: RequestsFailing
        eval_time: 7m
        exp_alerts:
          - exp_labels: { job: a, route: GET /x, severity: page }
            exp_annotations: { summary: "GET /x answers 10% of its requests with a 5xx" }

  - name: DependencyDown
    interval: 1m
    input_series:
      - { series: 'millrace_dependency_up{job="a",instance="i",dependency="database"}', values: 1 0x5 }
    alert_rule_test:
      - { alertname: DependencyDown, eval_time: 2m }
      - alertname: DependencyDown
        eval_time: 3m
        exp_alerts:
          - exp_labels: { job: a, instance: i, dependency: database, severity: page }
            exp_annotations: { summary: "i cannot reach the database" }

  - name: NoReplica
    interval: 1m
    input_series:
      - { series: 'millrace_dependency_up{job="a"}', values: 1 1 stale }
      - { series: 'millrace_dependency_up{job="b"}', values: 1x10 }
    alert_rule_test:
      - { alertname: NoReplica, eval_time: 3m }
      - alertname: NoReplica
        eval_time: 5m
        exp_alerts:
          - exp_labels: { job: a, severity: page }
            exp_annotations: { summary: "No replica answers for a" }
