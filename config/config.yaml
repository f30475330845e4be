# yaml-language-server: $schema=../workflows/config.schema.json
# The study, sized for two cores. docs/evaluation.md explains the keys.
version: 1
seed: 1

study: [point-select, point-select-skewed, tpcc, wordpress, timeline, stalls]
benchmarks: [costs, attach-1000, launches, kills, soak, idle]

# The machine's speed wanders from moment to moment, and short slices cancel most of that.
method: {slice_seconds: 0.1, rounds: 25, warmup_seconds: 0.3, calibration_seconds: 1}

servers:
  mysql: {flavor: mysql, binary: mysqld}
  mariadb: {flavor: mariadb, binary: mariadbd}
  mariadb-source: {flavor: mariadb, binary: build/peers/plain/mariadbd, data_from: mariadbd}

workloads:
  point-select: {script: oltp_point_select, tables: 2, rows: 200000}
  point-select-8: {script: oltp_point_select, tables: 8, rows: 50000, connections: 64}
  point-select-1000: {script: oltp_point_select, tables: 2, rows: 200000, connections: 1000}
  read-only: {script: oltp_read_only, tables: 2, rows: 200000, connections: 64}
  read-write: {script: oltp_read_write, tables: 2, rows: 200000, connections: 8}
  tpcc: {driver: tpcc, warehouses: 1, rows: 100000}
  wordpress: {driver: wordpress, rows: 100, connections: 2}
  ledger: {driver: ledger, rows: 10000, connections: 32}

variants:
  native: {}
  control: {} # native again: the A/A control
  dynamorio: {start: dynamorio}
  dynopt: {start: launch}
  attach: {start: attach}
  attach-stack: {start: attach, tiers: [php]}
  attach-briefly: {start: attach, options: [--duration, 0.3]}
  original: {start: launch, options: [-policy, original]}
  random: {start: launch, options: [-policy, random]}
  net: {start: launch, options: [-policy, net]}
  pettis-hansen: {start: launch, options: [-policy, pettis-hansen]}
  c3: {start: launch, options: [-policy, c3]}
  in-cache: {start: launch, options: [-mode, cache]}
  wrong-profile: {start: launch, train_on: tpcc}
  no-bind: {start: launch, options: [-disable, bind]}
  no-import: {start: launch, options: [-disable, import]}
  no-guard: {start: launch, options: [-disable, guard]}
  no-thread: {start: launch, options: [-disable, thread]}
  no-inline: {start: launch, options: [-disable, inline]}
  no-passes: {start: launch, options: [-disable, "bind,import,guard,thread,inline"]}
  huge-pages: {binary: build/peers/huge-pages/mariadbd}
  bolt: {binary: build/peers/bolt/mariadbd}
  pgo-lto: {binary: build/peers/pgo-lto/mariadbd}
  pgo-lto-bolt: {binary: build/peers/pgo-lto-bolt/mariadbd}

experiments:
  point-select:
    title: Point select at a fixed rate
    servers: [mysql, mariadb]
    workload: point-select
    variants: [native, control, dynamorio, dynopt]
    # Low enough for DynamoRIO, which needs twice the CPU, even when the machine slows down.
    method: {load: 0.17, replicates: 7, slice_seconds: 0.03, rounds: 120}
    goals:
      - {variant: dynopt, metric: factor, at_least: 1.05}
      - {variant: dynopt, metric: factor, of: low, at_least: 1}
      - {variant: control, metric: factor, of: low, at_least: 0.985, at_most: 1}
      - {variant: control, metric: factor, of: high, at_least: 1, at_most: 1.015}
      - {variant: dynopt, metric: optimize_seconds, of: max, at_most: 20}
      - {variant: dynopt, metric: pause_ms, of: max, at_most: 20}
      - {variant: dynopt, metric: added_mib, of: max, at_most: 32}

  point-select-skewed:
    title: Skewed point select on more data than the pool holds
    servers: [mysql, mariadb]
    workload: point-select
    variants: [native, control, dynopt]
    server: {options: {innodb-buffer-pool-size: 40M}}
    method: {load: 0.25, rounds: 20, warmup_seconds: 1}
    cases:
      pareto: {workload: {options: {rand-type: pareto}}}

  tpcc:
    title: TPC-C-like at a fixed rate
    servers: [mysql, mariadb]
    workload: tpcc
    variants: [native, control, dynopt]
    server: {options: {log-bin: binlog}}
    method: &tpcc {load: 0.3, slice_seconds: 0.25, rounds: 10, calibration_seconds: 2}

  wordpress:
    title: WordPress at a fixed rate
    servers: [mysql, mariadb]
    workload: wordpress
    variants: [native, control, dynopt, attach-stack]
    method: &wordpress
      {load: 0.6, slice_seconds: 0.5, rounds: 4, warmup_seconds: 0.5, calibration_seconds: 2}
    plot: [factor, stack_factor]

  timeline:
    title: Saturated read-only throughput while optimizing
    kind: timeline
    servers: [mysql, mariadb]
    workload: read-only
    variants: [native, dynopt, attach]
    method: {rate: saturated, replicates: 3, seconds: 10, lead_seconds: 3, warmup_seconds: 1}
    goals: &attach-goals
      - {variant: attach, metric: optimize_seconds, of: max, at_most: 7}
      - {variant: attach, metric: worst_second_percent, of: min, at_least: 75}
      - {variant: attach, metric: pause_ms, of: max, at_most: 20}

  stalls:
    title: Front-end stalls in read-only transactions
    kind: stalls
    servers: [mysql, mariadb]
    workload: read-only
    variants: [native, dynopt]
    method: {rate: saturated, replicates: 1, seconds: 5}
    model: {requests: 100}

  load-sweep:
    title: The factor against the load
    servers: [mysql, mariadb]
    workload: point-select
    variants: [native, control, dynopt]
    method: {train_saturated: true, rounds: 12}
    shared_profile: true
    sweep: {key: method.load, values: [0.05, 0.1, 0.2, 0.35], restart: false}

  io-bound:
    title: Read-write transactions on a disk slowed to 4,000 IOPS, with a small pool
    servers: [mysql, mariadb]
    workload: read-write
    variants: [native, control, dynopt]
    server:
      storage: disk
      disk_iops: 4000
      options: {innodb-buffer-pool-size: 16M, innodb-flush-method: O_DIRECT}
    method: {rate: saturated, slice_seconds: 1, rounds: 4, warmup_seconds: 1}
    shared_profile: true
    plot: [throughput_ratio, user_factor, idle_percent]

  scaling:
    title: Saturated point select by connections
    servers: [mysql, mariadb]
    workload: point-select-8
    variants: [native, control, dynopt]
    server: &as-published {options: {performance-schema: false}}
    method: {rate: saturated, rounds: 6}
    shared_profile: true
    cases:
      socket: {}
      tcp: {workload: {transport: tcp}}
    sweep: {key: workload.connections, values: [1, 4, 16, 64, 256, 1024], restart: false}
    plot: [throughput, throughput_ratio, p95_ms, p99_ms, idle_percent]

  cores:
    title: Saturated point select by the server's cores
    servers: [mysql, mariadb]
    workload: point-select-8
    variants: [native, control, dynopt]
    server: *as-published
    method: {rate: saturated, rounds: 10}
    shared_profile: true
    sweep: {key: server.cores, values: [1, 2]}
    plot: [throughput, idle_percent]

  setups:
    title: Saturated point select by set-up
    servers: [mysql]
    workload: point-select-8
    variants: [native, control, dynopt]
    server: *as-published
    method: {rate: saturated, rounds: 10}
    shared_profile: true
    cases:
      8-tables: {}
      1-table: {workload: {tables: 1, rows: 400000}}
      myisam: {workload: {engine: myisam}, server: {options: {key-buffer-size: 64M}}}
      4-sysbenches: {workload: {processes: 4}}
      optimized-sysbench: {workload: {optimized: true}}
      jemalloc: {server: {preload: /usr/lib/x86_64-linux-gnu/libjemalloc.so.2}}
      spin-delay-96: {server: {options: {innodb-spin-wait-delay: 96}}}
      skip-grant-tables: {server: {options: {skip-grant-tables: true}}}
    plot: [throughput]

  policies:
    title: Layout policies, the code cache and a wrong profile
    servers: [mysql, mariadb]
    workload: point-select
    variants:
      [native, control, dynopt, c3, pettis-hansen, net, original, random, wrong-profile, in-cache]
    method: {load: 0.2, slice_seconds: 0.04, rounds: 40}
    shared_profile: true

  passes:
    title: Each pass switched off
    servers: [mysql, mariadb]
    workload: point-select
    variants: [native, control, dynopt, no-bind, no-import, no-guard, no-thread, no-inline, no-passes]
    method: {load: 0.25, replicates: 5, slice_seconds: 0.03, rounds: 100}
    shared_profile: true

  models:
    title: Layout policies on modelled machines
    kind: models
    servers: [mysql, mariadb]
    workload: point-select
    variants: [native, dynopt, c3, pettis-hansen, net, original, random]
    method: {rate: saturated, replicates: 1, exclusive: false}
    model:
      machines: [host, haswell, skylake-sp, golden-cove, zen2, zen4, zen5]
      requests: 2000
      sizes:
        l1i: [8192, 16384, 32768, 65536, 131072, 262144]
        itlb: [16, 32, 64, 128, 256, 512]
      measured: policies

  peers:
    title: Peers on one MariaDB source build
    servers: [mariadb-source]
    workload: point-select
    variants: [native, control, huge-pages, bolt, pgo-lto, pgo-lto-bolt, dynopt]
    method: {load: 0.25, slice_seconds: 0.05, rounds: 40}
    cases:
      point-select: {}
      read-only: {workload: {script: oltp_read_only}}
      read-write: {workload: {script: oltp_read_write}}
      tpcc:
        workload: {driver: tpcc, warehouses: 1, rows: 100000}
        method: {<<: *tpcc, rounds: 16}
      wordpress:
        workload: {driver: wordpress, rows: 100, connections: 2}
        method: {<<: *wordpress, slice_seconds: 0.3, rounds: 16}
    mean: true
    goals:
      - {variant: dynopt, case: mean, metric: factor, versus: bolt, at_least: 2}
      - {variant: dynopt, case: mean, metric: factor, versus: pgo-lto-bolt, at_least: 1}
      - {variant: dynopt, metric: factor, at_least: 1}

  programs:
    title: Programs that dynopt was not tuned on
    kind: programs
    programs: [postgresql, redis, cpython, cc1plus]
    variants: [native, control, attach]
    method: {rounds: 30}
    plot: [factor, net_factor]
    goals:
      - {variant: attach, metric: factor, at_least: 1}

  costs:
    title: Launching beside attaching
    servers: [mysql, mariadb]
    workload: point-select
    variants: [native, control, dynopt, attach]
    method: {load: 0.25}
    plot: [factor, optimize_seconds, pause_ms, added_mib]

  attach-1000:
    title: Attaching at 1,000 connections
    kind: timeline
    servers: [mysql, mariadb]
    workload: point-select-1000
    variants: [native, attach]
    method: {rate: saturated, replicates: 2, seconds: 10, lead_seconds: 3, warmup_seconds: 1}
    goals: *attach-goals

  launches:
    title: Launches and clean stops under 32 connections
    kind: launches
    servers: [mysql, mariadb]
    workload: ledger
    variants: [dynopt]
    # MySQL starts faster without it.
    server: {options: {performance-schema: false}}
    method: {rate: 1000, replicates: 1, count: 100, exclusive: false}

  kills:
    title: The controller killed at random moments
    kind: kills
    servers: [mysql, mariadb]
    workload: ledger
    variants: [attach-briefly]
    method: {rate: 150, replicates: 1, count: 200, exclusive: false}

  soak:
    title: Memory through a mixed read-write soak
    kind: soak
    servers: [mysql, mariadb]
    workload: ledger
    variants: [native, dynopt]
    server: {options: {innodb-buffer-pool-size: 32M}}
    method: {rate: 300, replicates: 1, seconds: 1800, exclusive: false}
    goals:
      - {variant: dynopt, metric: extra_growth_mib, of: max, at_most: 4}

  idle:
    title: The service with nothing to do
    kind: idle
    servers: [mariadb]
    workload: ledger
    variants: [native]
    method: {rate: 1000, replicates: 1, seconds: 60, exclusive: false}
    goals:
      - {variant: native, metric: service_cpu_percent, of: max, at_most: 0.1}
