package wire

import (
	"context"
	"errors"
	"math/bits"
	"net"
	"sync"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/experimental"
	"google.golang.org/grpc/mem"
)

const (
	streamName = "/lexfs.Wire/Lane"
	// The connection's window only has to stay out of the way of the stream's.
	connWindow = 16 << 20
	// Replies need no flow control, since a caller has room for all that it asked for.
	replyWindow = 8 << 20
)

// codec sends a *mem.BufferSlice and receives into a *message, copying neither.
type codec struct{}

func (codec) Name() string { return "lexfs" }

func (codec) Marshal(v any) (mem.BufferSlice, error) { return *v.(*mem.BufferSlice), nil }

func (codec) Unmarshal(data mem.BufferSlice, v any) error {
	v.(*message).hold(data)
	return nil
}

// bufferPool holds buffers whose capacities are powers of two. Unlike gRPC's own it does not clear them.
type bufferPool [bits.UintSize]sync.Pool

var buffers = new(bufferPool)

func sizeClass(n int) int { return bits.Len(uint(max(n, 1) - 1)) }

func (p *bufferPool) Get(n int) *[]byte {
	if b, ok := p[sizeClass(n)].Get().(*[]byte); ok {
		*b = (*b)[:n]
		return b
	}
	b := make([]byte, n, 1<<sizeClass(n))
	return &b
}

func (p *bufferPool) Put(b *[]byte) { p[bits.Len(uint(cap(*b)))-1].Put(b) }

// share divides memory among the peers, so that a large job does not multiply it.
func (e *Endpoint) share(total, least, most int64) int {
	return int(min(max(total/int64(max(e.cfg.Nodes-1, 1)), least), most))
}

func (e *Endpoint) socketBuffer() int { return e.share(1<<20, 32<<10, 256<<10) }

// The window is what a peer may send ahead of its credit. HTTP/2 allows none below 64 KiB.
func (e *Endpoint) newServer() *grpc.Server {
	return grpc.NewServer(
		grpc.UnknownServiceHandler(e.serveStream),
		grpc.ForceServerCodecV2(codec{}),
		experimental.BufferPool(buffers),
		grpc.MaxRecvMsgSize(maxFrame),
		grpc.MaxConcurrentStreams(1),
		grpc.MaxHeaderListSize(4<<10),
		grpc.StaticStreamWindowSize(int32(e.share(e.cfg.Receive/2, 64<<10, 4<<20))),
		grpc.StaticConnWindowSize(connWindow),
		grpc.ReadBufferSize(e.socketBuffer()),
		grpc.WriteBufferSize(e.socketBuffer()),
		grpc.WaitForHandlers(true),
	)
}

// openStream starts gRPC on a connection that has passed the handshake, and on no other: redialling is
// left to the link, which knows what must be sent again.
func (e *Endpoint) openStream(ctx context.Context, c net.Conn) (*grpc.ClientConn, grpc.ClientStream, error) {
	unused := make(chan net.Conn, 1)
	unused <- c
	client, err := grpc.NewClient("passthrough:///peer",
		grpc.WithContextDialer(func(context.Context, string) (net.Conn, error) {
			select {
			case c := <-unused:
				return c, nil
			default:
				return nil, errors.New("connection lost")
			}
		}),
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		experimental.WithBufferPool(buffers),
		grpc.WithDisableRetry(),
		grpc.WithIdleTimeout(0),
		grpc.WithStaticStreamWindowSize(replyWindow),
		grpc.WithStaticConnWindowSize(connWindow),
		grpc.WithReadBufferSize(e.socketBuffer()),
		grpc.WithWriteBufferSize(e.socketBuffer()),
	)
	if err != nil {
		return nil, nil, err
	}
	stop := context.AfterFunc(ctx, func() { client.Close() })
	defer stop()
	stream, err := client.NewStream(context.Background(), &grpc.StreamDesc{ClientStreams: true, ServerStreams: true},
		streamName, grpc.ForceCodecV2(codec{}), grpc.MaxCallRecvMsgSize(maxFrame))
	if err != nil {
		client.Close()
		return nil, nil, err
	}
	return client, stream, nil
}
