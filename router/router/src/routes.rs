//! TGI's routes.

use std::sync::Arc;

use async_stream::try_stream;
use axum::body::Bytes;
use axum::extract::{FromRequest, Request, State};
use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use futures_util::StreamExt;
use futures_util::future::try_join_all;
use serde_json::{Value, json};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::backend::{Backend, Current};
use crate::error::{Error, Result};
use crate::generation;
use crate::validation::{Body, MAX_BEST_OF, MAX_STOP_SEQUENCES};

#[derive(Clone)]
struct App {
    current: Current,
    places: Arc<Semaphore>,
    num_places: u32,
}

pub fn app(current: Current, max_concurrent_requests: u32) -> Router {
    let places = Arc::new(Semaphore::new(max_concurrent_requests as usize));
    Router::new()
        .route("/", get(health).post(inference_api))
        .route("/generate", post(generate))
        .route("/generate_stream", post(generate_stream))
        .route("/health", get(health))
        .route("/info", get(info))
        .with_state(App { current, places, num_places: max_concurrent_requests })
}

impl App {
    fn backend(&self) -> Result<Arc<Backend>> {
        self.current.borrow().clone().ok_or_else(Error::unhealthy)
    }

    /// Takes one of the places for concurrent requests, which is free again when the permit is dropped.
    fn admit(&self) -> Result<(Arc<Backend>, OwnedSemaphorePermit)> {
        Ok((self.backend()?, self.places.clone().try_acquire_owned().map_err(|_| Error::overloaded())?))
    }
}

impl FromRequest<App> for Body {
    type Rejection = Error;

    async fn from_request(request: Request, app: &App) -> Result<Self> {
        Json::from_bytes(&Bytes::from_request(request, app).await?)
            .map(|Json(body)| body)
            .map_err(|why| Error::validation(why.body_text()))
    }
}

async fn health(State(app): State<App>) -> Result<()> {
    if app.backend()?.client.is_healthy().await { Ok(()) } else { Err(Error::unhealthy()) }
}

async fn info(State(app): State<App>) -> Result<Json<Value>> {
    let backend = app.backend()?;
    let model = backend.client.hello();
    Ok(Json(json!({
        "model_id": model.model,
        "model_pipeline_tag": if model.decoder_start_token_id.is_some() { "text2text-generation" } else { "text-generation" },
        "max_concurrent_requests": app.num_places,
        "max_best_of": MAX_BEST_OF,
        "max_stop_sequences": MAX_STOP_SEQUENCES,
        "max_input_tokens": model.max_seq_len - 1,
        "max_total_tokens": model.max_seq_len,
        "router": env!("CARGO_PKG_NAME"),
        "version": env!("CARGO_PKG_VERSION"),
    })))
}

/// Answers `POST /` as Hugging Face's inference API does: with a stream, or with an array of one reply.
///
/// By default it echoes the input, unless the model has an encoder.
async fn inference_api(app: State<App>, mut body: Body) -> Response {
    let continues_input = app.backend().is_ok_and(|backend| backend.client.hello().decoder_start_token_id.is_none());
    body.parameters.return_full_text.get_or_insert(continues_input);
    if body.stream == Some(true) {
        return generate_stream(app, body).await;
    }
    generate(app, body).await.map(|Json(reply)| Json([reply])).into_response()
}

async fn generate(State(app): State<App>, body: Body) -> Result<Json<Value>> {
    let ((backend, _place), body) = (app.admit()?, Arc::new(body));
    let count = body.parameters.best_of.unwrap_or(1).clamp(1, MAX_BEST_OF);
    let mut others = try_join_all((0..count).map(|_| generation::complete(backend.clone(), body.clone()))).await?;
    others.sort_by(|a, b| b.mean_logprob().total_cmp(&a.mean_logprob()));
    let mut best = others.remove(0);
    let mut reply = json!({ "generated_text": best.generated_text });
    if body.parameters.details == Some(true) || body.parameters.decoder_input_details == Some(true) {
        best.details.best_of_sequences = others;
        reply["details"] = json!(best.details);
    }
    Ok(Json(reply))
}

/// Streams an event for each token. As in TGI, an error is an event under status 200.
async fn generate_stream(State(app): State<App>, body: Body) -> Response {
    let wants_details = body.parameters.details == Some(true);
    let events = try_stream! {
        let (backend, _place) = app.admit()?;
        for await event in generation::events(backend, Arc::new(body), true) {
            yield event?;
        }
    };
    let encoded = events.map(move |outcome: Result<generation::Event>| match outcome {
        Ok(mut event) => {
            event.details = event.details.filter(|_| wants_details);
            Event::default().json_data(event)
        }
        Err(error) => Event::default().json_data(error),
    });
    Sse::new(encoded).keep_alive(KeepAlive::default()).into_response()
}
