# Prometheus alert rules, for a scrape job named `wakeline`. docs/runbook.md has the remedies.
# Every receiver reports the whole deployment, so these use the max over receivers, never the sum.
groups:
  - name: wakeline
    rules:
      - alert: WakelineDown
        expr: (max(up{job="wakeline"}) or vector(0)) == 0
        for: 2m
        labels: {severity: page}
        annotations:
          summary: No receiver is reachable, or PostgreSQL is down. Webhooks are being rejected.
      - alert: WakelineHasNoWorker
        expr: max(wakeline_workers) == 0
        for: 2m
        labels: {severity: page}
        annotations:
          summary: Events are stored, but nothing routes them or runs turns.
      - alert: WakelineCannotReachRedis
        expr: wakeline_redis_up == 0
        for: 2m
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.instance }} cannot use Redis, so work starts up to 1 s late."
      - alert: WakelineHasAProblem
        expr: max by (code) (wakeline_problem{code!="redis_unusable"}) == 1
        for: 1m
        labels: {severity: page}
        annotations:
          summary: "Wakeline reports {{ $labels.code }}. `wakeline doctor` shows the cause."
      - alert: WakelineIsBehind
        expr: max by (kind) (wakeline_backlog_age_seconds{kind=~"events|turns"}) > 120
        for: 5m
        labels: {severity: page}
        annotations:
          summary: "The oldest {{ $labels.kind }} have waited {{ $value | humanizeDuration }}."
      - alert: WakelineAgentIsFailing
        expr: max by (agent) (wakeline_agent_failing) == 1
        for: 5m
        labels: {severity: page}
        annotations:
          summary: "The agent {{ $labels.agent }} cannot work. `wakeline agents list` shows the cause."
      - alert: WakelineServerIsFailing
        expr: max by (server) (wakeline_server_failing) == 1
        for: 5m
        labels: {severity: page}
        annotations:
          summary: "Turns wait for the tool server {{ $labels.server }}. `wakeline overview` shows the cause."
      - alert: WakelineTurnsAreFailing
        expr: >
          max by (agent) (increase(wakeline_turns_total{state="failed"}[15m]))
          > 2 + 0.05 * max by (agent) (increase(wakeline_turns_total{state="completed"}[15m]))
        labels: {severity: page}
        annotations:
          summary: "Over 5% of the turns of {{ $labels.agent }} fail."
      - alert: WakelineTurnIsUncertain
        expr: max(wakeline_uncertain_turns) > 0
        for: 5m
        labels: {severity: ticket}
        annotations:
          summary: An operator must check whether a tool call happened, and resolve its turn.
      - alert: WakelineApprovalsWait
        expr: max(wakeline_pending_approvals) > 0
        for: 4h
        labels: {severity: ticket}
        annotations:
          summary: Calls wait for approval. Each is denied after 72 hours.
      - alert: WakelineSourceIsRejecting
        expr: >
          max by (source) (increase(wakeline_rejections_total{source!=""}[15m])) > 0
          unless max by (source) (increase(wakeline_events_total[15m])) > 0
        for: 10m
        labels: {severity: page}
        annotations:
          summary: "Every request to {{ $labels.source }} is rejected. Has its secret changed?"
      - alert: WakelineFeedIsFailing
        expr: max by (source) (wakeline_feed_failing) == 1
        for: 10m
        labels: {severity: page}
        annotations:
          summary: "A feed of {{ $labels.source }} fails. `wakeline overview` shows the cause."
      - alert: WakelineFeedHasAGap
        expr: max(increase(wakeline_own_events_total{type="source.gap"}[1h])) > 0
        labels: {severity: ticket}
        annotations:
          summary: A provider discarded events before a feed had read them.
      - alert: WakelineDestinationIsFailing
        expr: max by (destination) (wakeline_destination_failing) == 1
        for: 15m
        labels: {severity: ticket}
        annotations:
          summary: "Deliveries to {{ $labels.destination }} fail, and wait for their retries."
