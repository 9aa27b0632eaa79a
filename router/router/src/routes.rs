//! TGI's routes.

use std::convert::Infallible;
use std::sync::Arc;

use async_stream::{stream, try_stream};
use axum::body::Bytes;
use axum::extract::{FromRequest, Request, State};
use axum::http::header::{CONTENT_LENGTH, CONTENT_TYPE};
use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{AppendHeaders, IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Extension, Json, Router};
use futures_util::StreamExt;
use serde::Serialize;
use serde_json::{Value, json};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::backend::{Backend, Current};
use crate::connections::Connection;
use crate::error::{Error, Result};
use crate::generation::Call;
use crate::headers::{self, Headers};
use crate::limits::{Limits, MAX_BEST_OF, MAX_COUNTED_TOKENS, MAX_LONG_PROMPTS, MAX_STOP_SEQUENCES};
use crate::sequence;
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
        .route("/tokenize", post(tokenize))
        .route("/health", get(health))
        .route("/ping", get(health))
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

impl FromRequest<App> for Body {
    type Rejection = Error;

    async fn from_request(request: Request, app: &App) -> Result<Self> {
        Self::parse(&app.uploads.receive(request.into_body()).await?)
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
        "model_sha": backend.client.info().commit,
        "model_pipeline_tag": if model.decoder_start_token_id.is_some() { "text2text-generation" } else { "text-generation" },
        "max_concurrent_requests": app.limits.max_concurrent_requests,
        "max_best_of": MAX_BEST_OF,
        "max_stop_sequences": MAX_STOP_SEQUENCES,
        "max_input_tokens": model.max_seq_len - 1,
        "max_total_tokens": model.max_seq_len,
        "validation_workers": MAX_LONG_PROMPTS,
        "max_client_batch_size": 1, // no route takes several prompts
        "router": env!("CARGO_PKG_NAME"),
        "version": env!("CARGO_PKG_VERSION"),
        "sha": null,
        "docker_label": null,
    })))
}

/// Answers `POST /` as Hugging Face's inference API does: with a stream, or with an array of one reply.
///
/// By default it echoes the input, unless the model has an encoder.
async fn inference_api(app: State<App>, client: Client, mut body: Body) -> Result<Response> {
    let continues_input = app.backend().is_ok_and(|backend| backend.client.hello().decoder_start_token_id.is_none());
    body.parameters.return_full_text.get_or_insert(continues_input);
    if body.stream == Some(true) {
        return Ok(stream_events(app.0, client, Ok(body)));
    }
    let (call, place) = app.admit(client, body)?;
    let (reply, headers) = call.complete().await?;
    respond([reply], headers, place).await
}

async fn generate(app: State<App>, client: Client, body: Body) -> Result<Response> {
    let (call, place) = app.admit(client, body)?;
    let (reply, headers) = call.complete().await?;
    respond(reply, headers, place).await
}

async fn generate_stream(State(app): State<App>, client: Client, request: Request) -> Result<Response> {
    let body = Body::parse(&app.uploads.receive(request.into_body()).await?);
    Ok(stream_events(app, client, body))
}

async fn tokenize(app: State<App>, client: Client, body: Body) -> Result<Response> {
    let (call, place) = app.admit(client, body)?;
    let Call { backend, body, .. } = call.clone();
    let limit = MAX_COUNTED_TOKENS.max(2 * backend.client.hello().max_seq_len as usize);
    let spans = call.backend.offload(body.inputs.len(), move || backend.encoder.spans(&body.inputs, limit)).await?;
    respond(spans, Headers::new(), place).await
}

/// Sends a reply as JSON. The place is kept until the last chunk, so that unread replies cannot pile up.
async fn respond(reply: impl Serialize + Send + 'static, more: Headers, place: Place) -> Result<Response> {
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
    Ok((headers, AppendHeaders(more), axum::body::Body::from_stream(chunks.map(Ok::<_, Infallible>))).into_response())
}

/// Streams an event for each token. As in TGI, an error is an event under status 200.
fn stream_events(app: App, client: Client, body: Result<Body>) -> Response {
    let given = body.as_ref().ok();
    let wants_details = given.is_some_and(|body| body.parameters.details == Some(true));
    let headers = headers::of_stream(app.backend().ok().as_deref(), given.map(|body| body.inputs.as_str()));
    let events = try_stream! {
        let (call, _place) = app.admit(client, body?)?;
        let only_sequence = call.start(true).await?.remove(0);
        for await event in only_sequence {
            yield event?;
        }
    };
    let encoded = events.map(move |outcome: Result<sequence::Event>| match outcome {
        Ok(mut event) => {
            event.details = event.details.filter(|_| wants_details);
            Event::default().json_data(event)
        }
        Err(error) => Event::default().json_data(error),
    });
    (AppendHeaders(headers), Sse::new(encoded).keep_alive(KeepAlive::default())).into_response()
}
