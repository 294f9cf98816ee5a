//! With the `cuda` feature, compiles the attention kernel for each type of number.

use std::env;
use std::process::Command;

const KERNEL: &str = "src/compute/device/paged_attention.cu";

fn main() {
    println!("cargo::rerun-if-changed={KERNEL}\ncargo::rerun-if-env-changed=CUDA_COMPUTE_CAP");
    if env::var_os("CARGO_FEATURE_CUDA").is_none() {
        return;
    }

    // A driver compiles PTX for any later GPU.
    let architecture = format!(
        "-arch=sm_{}",
        env::var("CUDA_COMPUTE_CAP").unwrap_or("80".to_owned())
    );
    for element in ["float", "__half", "__nv_bfloat16"] {
        let output = format!(
            "{}/{element}.ptx",
            env::var("OUT_DIR").expect("cargo sets it")
        );
        let arguments = [
            "--ptx",
            &architecture,
            &format!("-DELEMENT={element}"),
            "-o",
            &output,
            KERNEL,
        ];

        assert!(
            Command::new("nvcc")
                .args(arguments)
                .status()
                .expect("nvcc must be on the PATH")
                .success()
        );
    }
}
