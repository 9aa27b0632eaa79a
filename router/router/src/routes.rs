//! TGI's routes.

use std::convert::Infallible;
use std::sync::Arc;

use async_stream::{stream, try_stream};
use axum::body::Bytes;
use axum::extract::{FromRequest, Request, State};
use axum::http::header::{CONTENT_LENGTH, CONTENT_TYPE};
use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Extension, Json, Router};
use futures_util::StreamExt;
use futures_util::future::try_join_all;
use serde::Serialize;
use serde_json::{Value, json};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::backend::{Backend, Current};
use crate::connections::Connection;
use crate::error::{Error, Result};
use crate::generation::{self, Call, Details};
use crate::limits::{Limits, MAX_BEST_OF, MAX_STOP_SEQUENCES};
use crate::upload::Uploads;
use crate::validation::Body;

const REPLY_CHUNK_BYTES: usize = 64 << 10;

type Client = Extension<Arc<Connection>>;

#[derive(Clone)]
struct App {
    current: Current,
    places: Arc<Semaphore>,
    uploads: Uploads,
    limits: Limits,
}

pub fn app(current: Current, limits: Limits) -> Router {
    let places = Arc::new(Semaphore::new(limits.max_concurrent_requests as usize));
    Router::new()
        .route("/", get(health).post(inference_api))
        .route("/generate", post(generate))
        .route("/generate_stream", post(generate_stream))
        .route("/health", get(health))
        .route("/info", get(info))
        .with_state(App { current, places, uploads: Uploads::new(&limits), limits })
}

impl App {
    fn backend(&self) -> Result<Arc<Backend>> {
        self.current.borrow().clone().ok_or_else(Error::unhealthy)
    }

    /// Takes one of the places for concurrent requests, and returns it with the call that may now run.
    fn admit(&self, Extension(connection): Client, body: Body) -> Result<(Call, Place)> {
        let call =
            Call { backend: self.backend()?, body: Arc::new(body), max_reply_bytes: self.limits.max_reply_bytes };
        let _permit = self.places.clone().try_acquire_owned().map_err(|_| Error::overloaded())?;
        connection.stop_waiting();
        Ok((call, Place { connection, _permit }))
    }
}

/// Holds a request's place until it is dropped. So long, its connection is not closed to make room for another.
struct Place {
    connection: Arc<Connection>,
    _permit: OwnedSemaphorePermit,
}

impl Drop for Place {
    fn drop(&mut self) {
        self.connection.start_waiting();
    }
}

#[derive(Serialize)]
struct Reply {
    generated_text: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    details: Option<Details>,
}

impl FromRequest<App> for Body {
    type Rejection = Error;

    async fn from_request(request: Request, app: &App) -> Result<Self> {
        Json::from_bytes(&app.uploads.receive(request.into_body()).await?)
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
        "max_concurrent_requests": app.limits.max_concurrent_requests,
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
async fn inference_api(app: State<App>, client: Client, mut body: Body) -> Result<Response> {
    let continues_input = app.backend().is_ok_and(|backend| backend.client.hello().decoder_start_token_id.is_none());
    body.parameters.return_full_text.get_or_insert(continues_input);
    if body.stream == Some(true) {
        return Ok(generate_stream(app, client, body).await);
    }
    let (call, place) = app.admit(client, body)?;
    respond([best_reply(call).await?], place).await
}

async fn generate(app: State<App>, client: Client, body: Body) -> Result<Response> {
    let (call, place) = app.admit(client, body)?;
    respond(best_reply(call).await?, place).await
}

/// Runs a call's `best_of` sequences, and returns the likeliest.
async fn best_reply(call: Call) -> Result<Reply> {
    let given = &call.body.parameters;
    let count = given.best_of.unwrap_or(1).clamp(1, MAX_BEST_OF);
    let mut others = try_join_all((0..count).map(|_| generation::complete(call.clone()))).await?;
    others.sort_by(|a, b| b.mean_logprob().total_cmp(&a.mean_logprob()));
    let mut best = others.remove(0);
    best.details.best_of_sequences = others;
    let wants_details = given.details == Some(true) || given.decoder_input_details == Some(true);
    Ok(Reply { generated_text: best.generated_text, details: wants_details.then_some(best.details) })
}

/// Sends a reply as JSON. The place is kept until the last chunk, so that unread replies cannot pile up.
async fn respond(reply: impl Serialize + Send + 'static, place: Place) -> Result<Response> {
    let encoded = tokio::task::spawn_blocking(move || serde_json::to_vec(&reply)).await.map_err(Error::generation)?;
    let mut rest = Bytes::from(encoded.map_err(Error::generation)?);
    let headers = [(CONTENT_TYPE, "application/json".to_owned()), (CONTENT_LENGTH, rest.len().to_string())];
    let chunks = stream! {
        while rest.len() > REPLY_CHUNK_BYTES {
            yield rest.split_to(REPLY_CHUNK_BYTES);
        }
        let last = Bytes::copy_from_slice(&rest); // a slice would keep the whole reply in memory
        drop((rest, place));
        yield last;
    };
    Ok((headers, axum::body::Body::from_stream(chunks.map(Ok::<_, Infallible>))).into_response())
}

/// Streams an event for each token. As in TGI, an error is an event under status 200.
async fn generate_stream(State(app): State<App>, client: Client, body: Body) -> Response {
    let wants_details = body.parameters.details == Some(true);
    let events = try_stream! {
        let (call, _place) = app.admit(client, body)?;
        for await event in generation::events(call, true) {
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
