//! Power and energy, against stand-ins for a DCGM exporter, RAPL and NVIDIA's driver.

use std::io::{Read, Write};
use std::net::TcpListener;
use std::process::Command;
use std::time::{Duration, Instant};

use serde_json::Value;

use crate::harness::*;

const SHORT: &str = "--requests 6 --rounds 1 --warmup 0 --positions 0";

/// Serves `page`, given the milliseconds since it began, and returns its URL.
fn exporter(page: fn(u128) -> String) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}/metrics", listener.local_addr().unwrap());
    let started = Instant::now();
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let _ = stream.read(&mut [0; 1024]);
            let _ = write!(
                stream,
                "HTTP/1.0 200 OK\r\n\r\n{}",
                page(started.elapsed().as_millis())
            );
        }
    });
    url
}

/// GPU 0 has two MIG slices and draws 100 W, and GPU 1 draws 150 W. The averaged gauges lag behind.
fn with_counters(millis: u128) -> String {
    let series = [(0, 1, 100), (0, 2, 100), (1, 0, 150)].map(|(gpu, slice, watts)| {
        let labels = format!("{{gpu=\"{gpu}\",UUID=\"GPU-{gpu}\",GPU_I_ID=\"{slice}\"}}");
        format!(
            "DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION{labels} {}\nDCGM_FI_DEV_POWER_USAGE{labels} 7\n",
            watts * millis
        )
    });
    series.concat()
}

fn with_gauges_only(_: u128) -> String {
    "DCGM_FI_DEV_POWER_USAGE{gpu=\"0\"} 100\nDCGM_FI_DEV_POWER_USAGE{gpu=\"1\"} 150.5\n".to_owned()
}

fn managed(name: &str, before: &str, settings: &str) -> String {
    let address = unused_address();
    format!(
        "[backends.{name}]\nurl = '{address}'\ncommand = '{before} exec {BINARY} sim --listen {address}'\n{settings}\n"
    )
}

fn watts(summary: &Value) -> Vec<&Value> {
    items(&summary["results"])
        .iter()
        .map(|result| &result["power_watts"])
        .collect()
}

#[test]
fn dcgm_gives_the_counters_of_the_engines_own_gpus_with_mig_slices_counted_once() {
    let place = Place::new();
    let engine = sim("--itl 10ms");
    let counters = exporter(with_counters);
    let running =
        |name: &str, power: &str| backend(name, &engine.url) + &format!("power = '{power}'\n");
    let config = [
        running("all", &counters),
        running("named", &format!("{counters}#0")),
        managed(
            "own",
            "CUDA_VISIBLE_DEVICES=1",
            &format!("power = '{counters}'"),
        ),
        running("gauges", &exporter(with_gauges_only)),
    ];

    let summary = place
        .write("c.toml", config.concat())
        .bench("out", &format!("-c c.toml {SHORT}"));
    for (seen, truth) in watts(&summary)
        .into_iter()
        .zip([250.0, 100.0, 150.0, 250.5])
    {
        assert_near(seen, truth, 0.1);
    }

    let gauges = &summary["results"][3];
    assert_near(
        &gauges["joules_per_output_token"],
        250.5 / number(&gauges["output_tokens_per_s"]),
        1e-3,
    );
}

#[test]
fn rapls_counter_may_start_over_and_what_cannot_be_read_is_null() {
    let place = Place::new();
    let engine = sim("--itl 10ms");
    let counter = place.path("rapl/intel-rapl:0/energy_uj");
    std::fs::create_dir_all(counter.parent().unwrap()).unwrap();
    place.write("rapl/intel-rapl:0/max_energy_range_uj", "80000000");

    // 50 W, on a counter that starts over every 1.6 s. It stops when the folder is gone.
    let started = Instant::now();
    let update = move || {
        let next = counter.with_extension("next");
        std::fs::write(
            &next,
            (started.elapsed().as_micros() * 50 % 80_000_000).to_string(),
        )?;
        std::fs::rename(&next, &counter)
    };

    std::thread::spawn(move || {
        while update().is_ok() {
            std::thread::sleep(Duration::from_millis(2));
        }
    });

    let table = |(name, power)| backend(name, &engine.url) + &format!("power = '{power}'\n");
    place.write(
        "c.toml",
        [("cpu", "./rapl"), ("unread", "./missing")]
            .map(table)
            .concat(),
    );
    let summary = place.bench("out", &format!("-c c.toml {SHORT}"));
    assert_near(watts(&summary)[0], 50.0, 0.1);
    assert!(summary["results"][1]["joules_per_output_token"].is_null());
}

#[test]
fn nvml_gives_the_counter_of_the_gpu_that_the_engine_runs_on() {
    let place = Place::new();
    let source = repository().join("tests/e2e/nvml_stand_in.c");
    let mut compiler = Command::new("cc");
    compiler
        .args(["-shared", "-fPIC", "-o"])
        .arg(place.path("libnvidia-ml.so.1"))
        .arg(source);
    assert!(compiler.status().unwrap().success());

    let config = [
        managed("found", "echo $$ > gpu-1.pid;", ""),
        managed("named", "", "power = 'nvml:0,2'"),
        managed("hidden", "echo 1 > gpu-1.pid;", ""),
    ];
    place.write("c.toml", config.concat());
    let mut bench = place.command(&format!("bench -c c.toml --out out {SHORT}"));
    let output = bench
        .env("LD_LIBRARY_PATH", place.path(""))
        .output()
        .unwrap();
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );

    let summary = place.json("out/summary.json");
    assert_near(watts(&summary)[0], 200.0, 0.1);
    assert_near(watts(&summary)[1], 400.0, 0.1);
    assert!(
        watts(&summary)[2].is_null(),
        "another's GPU was taken for the engine's"
    );
}
