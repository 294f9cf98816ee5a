use paceline_catalog::SetupError;
use paceline_launch::LaunchError;
use paceline_protocol::ApiError;

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum BenchError {
    /// The user's input is wrong.
    #[error(transparent)]
    Setup(#[from] SetupError),
    /// The input was fine, and the job failed.
    #[error("{0}")]
    Failed(String),
    #[error("interrupted")]
    Interrupted,
}

impl From<ApiError> for BenchError {
    fn from(error: ApiError) -> Self {
        Self::Failed(error.message)
    }
}

#[doc(hidden)]
impl From<LaunchError> for BenchError {
    fn from(error: LaunchError) -> Self {
        Self::Failed(error.to_string())
    }
}
