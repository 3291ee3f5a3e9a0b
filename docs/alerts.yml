# Prometheus alert rules. runbook.md has an entry for each.
groups:
  - name: millrace
    rules:
      - alert: DeadLetters
        expr: max by (job, consumer) (millrace_dead_letters) > 0
        labels: { severity: ticket }
        annotations: { summary: "{{ $labels.consumer }} has parked {{ $value }} messages" }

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

      - alert: ConsumerWaiting
        expr: sum by (job, consumer) (rate(millrace_messages_total{outcome="waited"}[2m])) > 0
        for: 10m
        labels: { severity: page }
        annotations: { summary: "{{ $labels.consumer }} keeps meeting an outage or a lock" }

      - alert: DependencyDown
        expr: millrace_dependency_up == 0
        for: 2m
        labels: { severity: page }
        annotations: { summary: "{{ $labels.instance }} cannot reach the {{ $labels.dependency }}" }
