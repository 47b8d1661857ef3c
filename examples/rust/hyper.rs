//! An unmodified hyper server and client, with a Weftline stream where a `TcpStream` would be.
//!
//! `cargo run -p weftline-examples --example hyper`

use anyhow::{Result, ensure};
use http_body_util::{BodyExt, Full};
use hyper::body::{Bytes, Incoming};
use hyper::{Request, Response, client, server};
use hyper_util::rt::TokioIo;
use weftline::stream::{Listener, Stream};
use weftline::{Address, SharedEndpoint};

const PORT: u16 = 80;

fn main() -> Result<()> {
    tokio::runtime::Runtime::new()?.block_on(async {
        let listener = Listener::new(&open()?, PORT)?;
        // The address is all that a client needs, in this process or on another host.
        let address = listener.endpoint().address();
        tokio::spawn(serve(listener));
        ask(&address).await
    })
}

fn open() -> Result<SharedEndpoint> {
    let endpoint = SharedEndpoint::open()?;
    tokio::spawn(endpoint.drive_on_tokio());
    Ok(endpoint)
}

async fn serve(listener: Listener) -> Result<()> {
    loop {
        let stream = TokioIo::new(listener.start_accept().await?);
        let service = hyper::service::service_fn(shout);
        tokio::spawn(server::conn::http1::Builder::new().serve_connection(stream, service));
    }
}

async fn shout(request: Request<Incoming>) -> hyper::Result<Response<Full<Bytes>>> {
    let text = request.into_body().collect().await?.to_bytes();
    Ok(Response::new(text.to_ascii_uppercase().into()))
}

async fn ask(server: &Address) -> Result<()> {
    let endpoint = open()?;
    let stream = Stream::start_open(&endpoint, endpoint.peer(server), PORT).await?;
    let link = endpoint.paths(stream.peer()).first().map_or("no link", |path| path.link);
    let (mut sender, connection) = client::conn::http1::handshake(TokioIo::new(stream)).await?;
    tokio::spawn(connection);

    for text in ["hello".to_owned(), "warp and weft ".repeat(300_000)] {
        sender.ready().await?;
        let request =
            Request::post("/shout").header("host", "example").body(Full::<Bytes>::from(text.clone()))?;
        let response = sender.send_request(request).await?;
        let status = response.status();
        let answer = response.into_body().collect().await?.to_bytes();
        ensure!(answer == text.to_ascii_uppercase(), "the answer is wrong");
        println!("POST /shout over {link}: {status}, {} bytes", answer.len());
    }
    Ok(())
}
