//! TGI's HTTP API in front of `tokenloom serve --ipc PATH`: the router owns HTTP and the tokenizer.

mod backend;
mod error;
mod generation;
mod routes;
mod validation;

use std::net::IpAddr;
use std::path::PathBuf;

use axum::serve::ListenerExt;
use clap::Parser;

#[derive(Parser)]
#[command(version, about = "Serves TGI's HTTP API from a Tokenloom executor")]
struct Args {
    /// The executor's socket
    #[arg(long)]
    socket: PathBuf,
    #[arg(long, default_value = "127.0.0.1")]
    hostname: IpAddr,
    #[arg(long, default_value_t = 3000)]
    port: u16,
    /// Further requests get a 429
    #[arg(long, default_value_t = 128)]
    max_concurrent_requests: u32,
}

#[tokio::main]
async fn main() -> std::io::Result<()> {
    let args = Args::parse();
    let listener = tokio::net::TcpListener::bind((args.hostname, args.port)).await?;
    eprintln!("Listening on http://{}", listener.local_addr()?);
    let app = routes::app(backend::keep_connected(args.socket), args.max_concurrent_requests);
    axum::serve(listener.tap_io(|stream| drop(stream.set_nodelay(true))), app).await
}
