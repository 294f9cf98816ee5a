//! With the `cuda` feature, compiles our kernels for each type of number and size of head.

use std::process::Command;
use std::{env, fs};

const SOURCE: &str = "src/cuda/source";

fn main() {
    println!("cargo::rerun-if-changed={SOURCE}");
    if env::var_os("CARGO_FEATURE_CUDA").is_none() {
        return;
    }

    let folder = env::var("OUT_DIR").expect("cargo sets it");
    let mut modules = String::new();
    for (dtype, is_bf16) in [("f16", 0), ("bf16", 1)] {
        for max_head_dim in [64, 128, 256] {
            let name = format!("{dtype}-{max_head_dim}");
            let ptx = format!("{folder}/{name}.ptx");
            // The driver compiles this PTX for whichever GPU it finds, from Ampere on.
            let status = Command::new("nvcc")
                .args(["--ptx", "-arch=compute_80", "--ftz=true", "-o", &ptx])
                .arg(format!("-DIS_BF16={is_bf16}"))
                .arg(format!("-DMAX_HEAD_DIM={max_head_dim}"))
                .arg(format!("{SOURCE}/kernels.cu"))
                .env_remove("NVCC_APPEND_FLAGS")
                .status();
            assert!(status.expect("nvcc must be on the PATH").success());
            modules += &format!("({name:?}, include_str!({ptx:?})),");
        }
    }
    fs::write(format!("{folder}/modules.rs"), format!("[{modules}]")).expect("OUT_DIR is writable");
}
