//! TGI's HTTP API in front of `tokenloom serve --ipc PATH`: the router owns HTTP and the tokenizer.

mod backend;
mod connections;
mod detokenizer;
mod error;
mod generation;
mod grammar;
mod headers;
mod limits;
mod prompt;
mod routes;
mod sequence;
mod upload;
mod validation;
mod vocabulary;

use std::net::IpAddr;
use std::path::PathBuf;

use clap::Parser;

use crate::limits::Limits;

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
    #[command(flatten)]
    limits: Limits,
}

#[tokio::main]
async fn main() -> std::io::Result<()> {
    let args = Args::parse();
    let listener = tokio::net::TcpListener::bind((args.hostname, args.port)).await?;
    eprintln!("Listening on http://{}", listener.local_addr()?);
    let limits = args.limits.fit_to_system()?;
    eprintln!("Taking {} connections and {} requests at once", limits.max_connections, limits.max_concurrent_requests);
    connections::serve(listener, routes::app(backend::keep_connected(args.socket), limits), limits).await
}
