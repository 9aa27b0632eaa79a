//! TGI's errors. Its clients choose their exception by `error_type`.

use std::time::Duration;

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde::Serialize;
use tokenloom_client::{Error as ClientError, ErrorKind};

/// The executor begins an error in a grammar with this.
const GUIDE_FIELD: &str = "guided_decoding_params:";

#[derive(Debug, Serialize)]
pub struct Error {
    #[serde(skip)]
    status: StatusCode,
    error: String,
    error_type: &'static str,
}

pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    pub fn validation(why: impl std::fmt::Display) -> Self {
        let error = format!("Input validation error: {why}");
        Self { status: StatusCode::UNPROCESSABLE_ENTITY, error, error_type: "validation" }
    }

    pub fn unreadable(why: impl std::fmt::Display) -> Self {
        Self { status: StatusCode::BAD_REQUEST, ..Self::validation(format!("the body cannot be read: {why}")) }
    }

    pub fn too_large(max_bytes: usize) -> Self {
        let why = format!("the body must have at most {max_bytes} bytes");
        Self { status: StatusCode::PAYLOAD_TOO_LARGE, ..Self::validation(why) }
    }

    pub fn too_slow(timeout: Duration) -> Self {
        let why = format!("the body must arrive within {timeout:?}");
        Self { status: StatusCode::REQUEST_TIMEOUT, ..Self::validation(why) }
    }

    pub fn generation(why: impl std::fmt::Display) -> Self {
        let error = format!("Request failed during generation: {why}");
        Self { status: StatusCode::FAILED_DEPENDENCY, error, error_type: "generation" }
    }

    pub fn incomplete(why: impl std::fmt::Display) -> Self {
        let error = format!("Incomplete generation: {why}");
        Self { status: StatusCode::INTERNAL_SERVER_ERROR, error, error_type: "incomplete_generation" }
    }

    pub fn overloaded() -> Self {
        Self { status: StatusCode::TOO_MANY_REQUESTS, error: "Model is overloaded".into(), error_type: "overloaded" }
    }

    pub fn unhealthy() -> Self {
        Self { status: StatusCode::SERVICE_UNAVAILABLE, error: "unhealthy".into(), error_type: "healthcheck" }
    }
}

impl From<ClientError> for Error {
    fn from(error: ClientError) -> Self {
        match error {
            ClientError::Refused { kind: ErrorKind::Invalid | ErrorKind::Unsupported, message } => {
                Self::validation(message.replacen(GUIDE_FIELD, "`grammar`:", 1))
            }
            ClientError::Refused { kind: ErrorKind::Overloaded, .. } => Self::overloaded(),
            ClientError::Refused { .. } => Self::unhealthy(),
            ClientError::Failed(_) => Self::generation(error),
            ClientError::Disconnected(_) => Self::incomplete(error),
        }
    }
}

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        (self.status, Json(self)).into_response()
    }
}
