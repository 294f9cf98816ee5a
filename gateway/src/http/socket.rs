//! A client's socket with a write buffer, so that a reply's head and body leave in one system call.
//!
//! pingora flushes after every event, so none is reserved back. It buffers only its own listeners.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};

use pingora_core::protocols::l4::stream::Stream;
use pingora_core::protocols::l4::virt::{VirtualSockOpt, VirtualSocket, VirtualSocketStream};
use tokio::io::{AsyncRead, AsyncWrite, BufWriter, ReadBuf};
use tokio::net::TcpStream;

const BUFFER_BYTES: usize = 2048;

pub(crate) fn buffered(socket: TcpStream) -> Stream {
    VirtualSocketStream::new(Box::new(Buffered(BufWriter::with_capacity(
        BUFFER_BYTES,
        socket,
    ))))
    .into()
}

#[derive(Debug)]
struct Buffered(BufWriter<TcpStream>);

impl VirtualSocket for Buffered {
    fn set_socket_option(&self, _: VirtualSockOpt) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }
}

impl AsyncRead for Buffered {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_read(context, buffer)
    }
}

impl AsyncWrite for Buffered {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_shutdown(context)
    }
}
