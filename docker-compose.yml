# The sample truck, one container for each ECU. See docs/deployment.md.
#
#   docker compose up                        on vcan; needs `sudo modprobe -a can-raw vcan` on the host
#   SECOC_LINK=softcan docker compose up     on a host without vcan
#   docker compose --profile attack up       with forged and replayed frames
name: secoc-truck

x-locked: &locked
  image: secoc
  pull_policy: never
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  tmpfs: [/tmp]
  init: true

x-ecu: &ecu
  <<: *locked
  network_mode: service:bus
  restart: unless-stopped
  depends_on:
    bus: { condition: service_healthy }
  environment:
    SLOWDOWN: ${SECOC_SLOWDOWN:-1}
  healthcheck: &heartbeat
    test: find /tmp/alive -mmin -1 | grep -q .
    interval: ${SECOC_HEALTH_INTERVAL:-10s}
    timeout: 60s
    start_period: 10m

services:
  provision:
    <<: *locked
    build:
      context: .
      dockerfile: deploy/Dockerfile
      args: { BASE: "${BASE:-python:3.12-slim}" }
    pull_policy: build
    command: prepare-truck
    user: root
    cap_add: [CHOWN, DAC_OVERRIDE]
    network_mode: none
    environment: &link
      SECOC_LINK: ${SECOC_LINK:-vcan}
    volumes:
      - vehicle:/vehicle
      - service-keys:/keys/@service
      - gateway-keys:/keys/Gateway
      - brake-keys:/keys/Brake
      - cruise-keys:/keys/Cruise
      - dashboard-keys:/keys/Dashboard
      - doors-keys:/keys/Doors
      - engine-keys:/keys/Engine
      - gearbox-keys:/keys/Gearbox
      - lights-keys:/keys/Lights
      - radar-keys:/keys/Radar
      - retarder-keys:/keys/Retarder
      - steering-keys:/keys/Steering
      - suspension-keys:/keys/Suspension
      - telematics-keys:/keys/Telematics
      - tester-keys:/keys/Tester
      - rear-axle-flash:/keys/RearAxle

  # It owns the network namespace that holds the buses, or else runs the softcan hub.
  bus:
    <<: *locked
    user: root
    cap_add: [NET_ADMIN, SETUID, SETGID, KILL]
    network_mode: none
    depends_on:
      provision: { condition: service_completed_successfully }
    environment: *link
    volumes: ["hub:/run/secoc"]
    command:
      - sh
      - -ec
      - |
        unprivileged="setpriv --reuid 1000 --regid 1000 --clear-groups"
        if [ "$$SECOC_LINK" != vcan ]; then exec $$unprivileged secoc bus; fi
        for bus in powertrain chassis body axle trailer; do ip link add dev $$bus mtu 72 up type vcan; done
        exec $$unprivileged sleep infinity
    healthcheck:
      <<: *heartbeat
      test: ip link show trailer || grep -q softcan.sock /proc/net/unix
      interval: ${SECOC_HEALTH_INTERVAL:-2s}

  gateway:
    <<: *ecu
    # Its host also keys the supplier's ECU over UDS, whose master key of delivery is all zeros.
    command:
      - sh
      - -c
      - |
        printf '%032d' 0 >/tmp/delivery.hex
        until [ -e /tmp/alive ] && secoc keys load /vehicle RearAxle --auth-key /tmp/delivery.hex; do sleep 5; done &
        exec secoc gateway /vehicle --heartbeat /tmp/alive
    volumes: ["vehicle:/vehicle:ro", "hub:/run/secoc:ro", "gateway-keys:/keys/Gateway", "service-keys:/keys/@service"]

  brake:
    <<: *ecu
    command: python3 -m secoc_tools.sample ecu /vehicle/vehicle.toml Brake /tmp/alive
    volumes: ["vehicle:/vehicle:ro", "hub:/run/secoc:ro", "brake-keys:/keys/Brake"]

  cruise:
    <<: *ecu
    command: python3 -m secoc_tools.sample ecu /vehicle/vehicle.toml Cruise /tmp/alive
    volumes: ["vehicle:/vehicle:ro", "hub:/run/secoc:ro", "cruise-keys:/keys/Cruise"]

  dashboard:
    <<: *ecu
    command: python3 -m secoc_tools.sample ecu /vehicle/vehicle.toml Dashboard /tmp/alive
    volumes: ["vehicle:/vehicle:ro", "hub:/run/secoc:ro", "dashboard-keys:/keys/Dashboard"]

  doors:
    <<: *ecu
    command: python3 -m secoc_tools.sample ecu /vehicle/vehicle.toml Doors /tmp/alive
    volumes: ["vehicle:/vehicle:ro", "hub:/run/secoc:ro", "doors-keys:/keys/Doors"]

  engine:
    <<: *ecu
    command: python3 -m secoc_tools.sample ecu /vehicle/vehicle.toml Engine /tmp/alive
    volumes: ["vehicle:/vehicle:ro", "hub:/run/secoc:ro", "engine-keys:/keys/Engine"]

  gearbox:
    <<: *ecu
    command: python3 -m secoc_tools.sample ecu /vehicle/vehicle.toml Gearbox /tmp/alive
    volumes: ["vehicle:/vehicle:ro", "hub:/run/secoc:ro", "gearbox-keys:/keys/Gearbox"]

  lights:
    <<: *ecu
    command: python3 -m secoc_tools.sample ecu /vehicle/vehicle.toml Lights /tmp/alive
    volumes: ["vehicle:/vehicle:ro", "hub:/run/secoc:ro", "lights-keys:/keys/Lights"]

  radar:
    <<: *ecu
    command: python3 -m secoc_tools.sample ecu /vehicle/vehicle.toml Radar /tmp/alive
    volumes: ["vehicle:/vehicle:ro", "hub:/run/secoc:ro", "radar-keys:/keys/Radar"]

  retarder:
    <<: *ecu
    command: python3 -m secoc_tools.sample ecu /vehicle/vehicle.toml Retarder /tmp/alive
    volumes: ["vehicle:/vehicle:ro", "hub:/run/secoc:ro", "retarder-keys:/keys/Retarder"]

  steering:
    <<: *ecu
    command: python3 -m secoc_tools.sample ecu /vehicle/vehicle.toml Steering /tmp/alive
    volumes: ["vehicle:/vehicle:ro", "hub:/run/secoc:ro", "steering-keys:/keys/Steering"]

  suspension:
    <<: *ecu
    command: python3 -m secoc_tools.sample ecu /vehicle/vehicle.toml Suspension /tmp/alive
    volumes: ["vehicle:/vehicle:ro", "hub:/run/secoc:ro", "suspension-keys:/keys/Suspension"]

  telematics:
    <<: *ecu
    command: python3 -m secoc_tools.sample ecu /vehicle/vehicle.toml Telematics /tmp/alive
    volumes: ["vehicle:/vehicle:ro", "hub:/run/secoc:ro", "telematics-keys:/keys/Telematics"]

  trailer:
    <<: *ecu
    command: python3 -m secoc_tools.sample ecu /vehicle/vehicle.toml Trailer /tmp/alive
    volumes: ["vehicle:/vehicle:ro", "hub:/run/secoc:ro"]

  # A supplier's ECU, with a stock AUTOSAR stack. It is healthy once its SHE has been loaded.
  rear-axle:
    <<: *ecu
    command: python3 -m secoc_tools.sample supplied /vehicle/vehicle.toml /flash /tmp/alive
    volumes: ["vehicle:/vehicle:ro", "hub:/run/secoc:ro", "rear-axle-flash:/flash"]

  attacker:
    <<: *ecu
    profiles: [attack]
    command: python3 -m secoc_tools.sample inject /vehicle/vehicle.toml chassis
    volumes: ["vehicle:/vehicle:ro", "hub:/run/secoc:ro"]
    healthcheck: { disable: true }

  # docker compose run --rm tester
  tester:
    <<: *locked
    profiles: [tools]
    network_mode: service:bus
    command: secoc top /vehicle --node Tester
    volumes: ["vehicle:/vehicle:ro", "hub:/run/secoc:ro", "tester-keys:/keys/Tester"]

volumes:
  vehicle:
  hub:
  service-keys:
  gateway-keys:
  brake-keys:
  cruise-keys:
  dashboard-keys:
  doors-keys:
  engine-keys:
  gearbox-keys:
  lights-keys:
  radar-keys:
  retarder-keys:
  steering-keys:
  suspension-keys:
  telematics-keys:
  tester-keys:
  rear-axle-flash:
