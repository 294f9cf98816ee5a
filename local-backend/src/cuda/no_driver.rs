//! Takes the place of `driver.rs` in a build without CUDA.

use candle_core::{Device, Error};

use super::{Gpu, Launch};
use crate::Result;

fn lacking<T>() -> Result<T> {
    Err(Error::msg(
        "this binary was built without `--features cuda`",
    ))
}

pub(crate) fn open(_number: usize) -> Result<Device> {
    lacking()
}

pub(crate) fn free_memory(_device: &Device) -> Result<usize> {
    lacking()
}

pub(crate) fn describe(_device: &Device) -> Result<Gpu> {
    lacking()
}

pub(super) fn run(_device: &Device, _module: &str, _launch: &Launch) -> Result<()> {
    lacking()
}
