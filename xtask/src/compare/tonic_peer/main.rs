//! Times a unary gRPC echo, as `weftline bench rpc` times a call.
//!
//! `tonic-peer serve AT` and `tonic-peer call AT BYTES SECONDS`, where `AT` is `IP:PORT` or a Unix
//! socket's path. The caller prints the median round trip in nanoseconds. Each side has one thread,
//! which is tokio's quickest arrangement for one call at a time.

use std::convert::Infallible;
use std::io::Write;
use std::time::{Duration, Instant};

use tokio_stream::wrappers::UnixListenerStream;
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Endpoint, Server};
use tonic::{Request, Response, Status};
use tonic_prost::ProstCodec;
use tower::service_fn;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const WARM_UP_CALLS: usize = 200;

#[derive(Clone, PartialEq, prost::Message)]
struct Payload {
    #[prost(bytes = "vec", tag = "1")]
    bytes: Vec<u8>,
}

fn main() -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    match &Vec::from_iter(std::env::args().skip(1))[..] {
        [role, at] if role == "serve" => runtime.block_on(serve(at)),
        [role, at, size, seconds] if role == "call" => {
            let call = call(at.clone(), size.parse()?, Duration::from_secs_f64(seconds.parse()?));
            // As a task, so that its wake-ups stay inside the scheduler.
            let nanos =
                runtime.block_on(runtime.spawn(async { call.await.map_err(|error| error.to_string()) }));
            Ok(writeln!(std::io::stdout(), "{}", nanos??)?)
        }
        _ => Err("the arguments are `serve AT` or `call AT BYTES SECONDS`".into()),
    }
}

async fn serve(at: &str) -> Result<()> {
    let service = service_fn(|request: tonic::codegen::http::Request<tonic::body::Body>| async {
        let echo =
            service_fn(|call: Request<Payload>| async { Ok::<_, Status>(Response::new(call.into_inner())) });
        Ok::<_, Infallible>(tonic::server::Grpc::new(ProstCodec::default()).unary(echo, request).await)
    });
    if let Ok(address) = at.parse() {
        let incoming = TcpIncoming::bind(address)?.with_nodelay(Some(true));
        println!("{}", incoming.local_addr()?);
        Ok(Server::builder().serve_with_incoming(service, incoming).await?)
    } else {
        let incoming = UnixListenerStream::new(tokio::net::UnixListener::bind(at)?);
        println!("{at}");
        Ok(Server::builder().serve_with_incoming(service, incoming).await?)
    }
}

async fn call(at: String, size: usize, time: Duration) -> Result<u128> {
    let scheme = if at.starts_with('/') { "unix" } else { "http" };
    let endpoint = Endpoint::from_shared(format!("{scheme}://{at}"))?;
    let mut client = tonic::client::Grpc::new(endpoint.connect().await?);
    let (mut samples, mut spent) = (Vec::new(), Duration::ZERO);
    for turn in 0.. {
        let start = Instant::now();
        let sent = Payload { bytes: vec![turn as u8; size] };
        client.ready().await?;
        let method = tonic::codegen::http::uri::PathAndQuery::from_static("/bench.Echo/Echo");
        let reply: Response<Payload> =
            client.unary(Request::new(sent.clone()), method, ProstCodec::default()).await?;
        if *reply.get_ref() != sent {
            return Err("wrong data".into());
        }
        if turn >= WARM_UP_CALLS {
            samples.push(start.elapsed());
            spent += start.elapsed();
            if spent >= time {
                break;
            }
        }
    }
    samples.sort();
    Ok(samples[samples.len() / 2].as_nanos())
}
