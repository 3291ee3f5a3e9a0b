# Prometheus alert rules. Millrace's docs/runbook.md has an entry for each.
# Every service has the same metrics, so one set of rules serves them all. Scrape each as a job of its own.
groups:
  - name: millrace
    rules:
      - alert: DeadLetters
        expr: max by (job, consumer) (millrace_dead_letters - millrace_unhandled_messages) > 0
        labels: { severity: ticket }
        annotations: { summary: "{{ $labels.consumer }} has parked {{ $value }} messages" }

      - alert: UnhandledType
        expr: max by (job, consumer) (millrace_unhandled_messages) > 0
        labels: { severity: ticket }
        annotations: { summary: "{{ $labels.consumer }} has parked {{ $value }} messages of a type that nobody has decided about" }

      - alert: OutboxStuck
        expr: max by (job) (millrace_outbox_oldest_seconds) > 120
        for: 1m
        labels: { severity: page }
        annotations: { summary: "An event has been unsent for {{ $value | humanizeDuration }}" }

      - alert: BacklogGrowing
        expr: >
          max by (job, consumer) (millrace_backlog_messages) > 1000
          and max by (job, consumer) (deriv(millrace_backlog_messages[10m])) >= 0
        for: 10m
        labels: { severity: page }
        annotations: { summary: "{{ $labels.consumer }} is {{ $value }} messages behind, and not catching up" }

      - alert: ConsumerStalled
        expr: max by (job, consumer) (millrace_consumer_problem) > 0
        for: 5m
        labels: { severity: page }
        annotations: { summary: "{{ $labels.consumer }} makes no progress; status says why" }

      - alert: WaitingTooLong
        expr: >
          max by (job, consumer) (millrace_waiting_oldest_seconds) > 86400
          or max by (job, consumer) (millrace_waiting_messages) > 500000
        labels: { severity: ticket }
        annotations: { summary: "{{ $labels.consumer }} has messages waiting for too long, or too many" }

      - alert: TimersLate
        expr: max by (job) (millrace_timers_overdue_seconds) > 60
        for: 2m
        labels: { severity: page }
        annotations: { summary: "A timer is {{ $value | humanizeDuration }} late" }

      - alert: MessagesLost
        expr: max by (job, consumer) (millrace_lost_messages) > 0
        labels: { severity: page }
        annotations: { summary: "The broker dropped at least {{ $value }} messages that {{ $labels.consumer }} had not read" }

      - alert: ConsumerWaiting
        expr: sum by (job, consumer) (rate(millrace_messages_total{outcome="waited"}[2m])) > 0
        for: 10m
        labels: { severity: page }
        annotations: { summary: "{{ $labels.consumer }} keeps meeting an outage or a lock" }

      - alert: RequestsFailing
        expr: >
          sum by (job, route) (rate(millrace_http_requests_total{status=~"5.."}[5m]))
          / sum by (job, route) (rate(millrace_http_requests_total[5m])) > 0.01
        for: 5m
        labels: { severity: page }
        annotations: { summary: "{{ $labels.route }} answers {{ $value | humanizePercentage }} of its requests with a 5xx" }

      - alert: DependencyDown
        expr: millrace_dependency_up == 0
        for: 2m
        labels: { severity: page }
        annotations: { summary: "{{ $labels.instance }} cannot reach the {{ $labels.dependency }}" }

      - alert: NoReplica
        expr: absent(millrace_dependency_up) or (group by (job) (last_over_time(millrace_dependency_up[1d])) unless on (job) millrace_dependency_up)
        for: 2m
        labels: { severity: page }
        annotations: { summary: "No replica answers for {{ or $labels.job \"any service\" }}" }
