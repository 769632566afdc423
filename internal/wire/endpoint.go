// Package wire carries calls between the daemons of a job.
//
// A call runs its handler once, however often the connection drops, and has no deadline: it ends with
// the handler's answer or with the peer's death. Each lane to each peer is one TCP connection, dialled
// when first needed, that carries one gRPC stream. Payloads pass through gRPC unparsed.
//
//	handshake.go  both ends prove the secret before gRPC sees the connection
//	call.go       the caller gives each call a slot and a sequence number, and resends it after a drop
//	serve.go      the callee takes credit, reads the payload, and remembers each slot's last reply
//	liveness.go   heartbeats, and what follows a death
package wire

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/rs/zerolog"
	"golang.org/x/sync/semaphore"
	"google.golang.org/grpc"
)

// ID is the number of a method on the wire.
type ID uint8

const (
	methodPing ID = iota
	methodDeath
)

// A Lane never queues behind another. Only Data and Backing carry payloads.
type Lane int

const (
	Control Lane = iota
	Data
	Backing
	lanes
)

const (
	// Supervisor is the pseudo node as which `lexfs run` joins.
	Supervisor = -1
	// MaxPayload and MaxHead limit a request and a reply alike.
	MaxPayload = 2 << 20
	MaxHead    = 1 << 20

	defaultPeerTimeout = 10 * time.Second
	closeGrace         = 500 * time.Millisecond
)

// Config describes one node. Job, Nodes, Secret, Version and Encrypt must be the same on all.
type Config struct {
	Job         string
	Node, Nodes int
	Secret      []byte
	Version     string
	Encrypt     bool
	Listen      string // host:port, "@name" for an abstract Unix socket, or "" for none
	PeerTimeout time.Duration
	// Receive bounds the unreleased inbound Data payload, over all peers. Replies and flow-control
	// windows each take up to half as much again.
	Receive int64
	Log     zerolog.Logger
	// Network, for tests, replaces the machine's own.
	Network Network
	// Trace, for tests, is told of each call or transfer to another node before it starts, and may block.
	Trace func(to int, method string)
	// Fault, for tests, is asked before and after each send. An error drops the connection.
	Fault func(to int, m ID) error
}

// Stats counts what has crossed the network, heartbeats included.
type Stats struct {
	MessagesSent, MessagesReceived int64
	BytesSent, BytesReceived       int64
	Connections                    int64 // open now, in both directions
	Reconnects                     int64
	Refused                        int64 // connections that failed the handshake
}

type route struct {
	lane    Lane
	handler Handler
}

// An Endpoint is one node's end of the wire.
type Endpoint struct {
	cfg         Config
	incarnation string // tells a restarted daemon from the one it replaces
	peers       []*peer
	routes      [256]atomic.Pointer[route]
	receive     [lanes]*credit
	replies     [lanes]*credit
	listener    *listener
	subnets     []netip.Prefix
	handlers    sync.Map
	scratch     stock
	server      *grpc.Server
	work        chan *Request

	ctx          context.Context
	cancel       context.CancelCauseFunc
	closing      context.Context
	startClosing context.CancelFunc
	closeOnce    sync.Once
	handling     tally // requests not yet answered
	inbound      tally // inbound connections
	tasks        tally // the goroutines that Close waits for

	leaving atomic.Bool
	ticks   atomic.Int64
	idle    atomic.Int32 // workers waiting for a request

	messagesSent, messagesReceived, bytesSent, bytesReceived atomic.Int64
	connections, reconnects, refused                         atomic.Int64

	mu     sync.Mutex
	onDead []func(node int)
	deaths []int
}

// Listen opens the node's port. Register every handler before telling peers the address.
func Listen(cfg Config) (*Endpoint, error) {
	if cfg.Node < Supervisor || cfg.Node >= cfg.Nodes {
		return nil, fmt.Errorf("node %d is not one of %d nodes", cfg.Node, cfg.Nodes)
	}
	if len(cfg.Secret) == 0 && (cfg.Listen != "" || cfg.Nodes > 1) {
		return nil, errors.New("the job has no secret")
	}
	if cfg.PeerTimeout <= 0 {
		cfg.PeerTimeout = defaultPeerTimeout
	}
	cfg.Receive = max(cfg.Receive, MaxPayload)
	e := &Endpoint{cfg: cfg, incarnation: rand.Text(), work: make(chan *Request)}
	e.ctx, e.cancel = context.WithCancelCause(context.Background())
	e.receive[Data], e.replies[Data] = newCredit(cfg.Receive), newCredit(max(cfg.Receive/2, MaxPayload))
	e.receive[Backing], e.replies[Backing] = newCredit(2*MaxPayload), newCredit(2*MaxPayload)
	for node := Supervisor; node < cfg.Nodes; node++ {
		e.peers = append(e.peers, newPeer(e, node))
	}
	e.Handle(methodPing, Control, func(*Request) ([]byte, error) { return nil, nil })
	e.closing, e.startClosing = context.WithCancel(e.ctx)
	e.scratch.unmade = cfg.Receive / scratchSize
	methodFence.Serve(e, e.serveFence)
	Serve(e, methodDeath, e.hearOfDeath)
	if cfg.Listen != "" {
		var err error
		if e.listener, err = newListener(e); err != nil {
			e.cancel(err)
			return nil, err
		}
		e.subnets, e.server = subnetsOf(e.listener.ports), e.newServer()
		for _, port := range e.listener.ports {
			e.tasks.run(func() { e.listener.run(port) })
		}
		e.tasks.run(func() { _ = e.server.Serve(e.listener) }) // ends only when stopped
	}
	e.tasks.run(e.monitor)
	return e, nil
}

func (e *Endpoint) addrsOf(node int) []string {
	if addrs := e.peer(node).addr.Load(); addrs != nil {
		return *addrs
	}
	return nil
}

// Addr is where the node listens, or "".
func (e *Endpoint) Addr() string {
	if e.listener == nil {
		return ""
	}
	var addrs []string
	for _, port := range e.listener.ports {
		addrs = append(addrs, port.Addr().String())
	}
	return strings.Join(addrs, ",")
}

// SetPeer says where a node listens. Calls made earlier wait for it, up to the peer timeout.
func (e *Endpoint) SetPeer(node int, addr string) {
	if p := e.peer(node); p != nil && addr != "" {
		p.addr.Store(new(splitAddrs(addr)))
	}
}

// Handle registers the handler of a method. Callers too must register it, to know its lane.
func (e *Endpoint) Handle(m ID, lane Lane, h Handler) {
	e.routes[m].Store(&route{lane, h})
}

// Stats returns the counters.
func (e *Endpoint) Stats() Stats {
	return Stats{
		MessagesSent: e.messagesSent.Load(), MessagesReceived: e.messagesReceived.Load(),
		BytesSent: e.bytesSent.Load(), BytesReceived: e.bytesReceived.Load(),
		Connections: e.connections.Load(), Reconnects: e.reconnects.Load(), Refused: e.refused.Load(),
	}
}

// Close gives running handlers a moment to answer, tells the callers that this node has gone, and ends
// this node's own calls with EIO. It does not wait for a handler that stays blocked.
func (e *Endpoint) Close() error {
	e.closeOnce.Do(func() {
		e.Leaving()
		if e.server != nil {
			e.handling.waitAtMost(closeGrace)
			e.startClosing()
			for _, p := range e.peers {
				p.sayGoodbye()
			}
			e.inbound.waitAtMost(closeGrace)
		}
		e.cancel(fmt.Errorf("this daemon has left the job: %w", syscall.EIO))
		if e.server != nil {
			e.listener.Close()
			e.server.Stop()
		}
		<-e.tasks.zero()
	})
	return nil
}

func (e *Endpoint) peer(node int) *peer {
	if node < Supervisor || node >= e.cfg.Nodes {
		return nil
	}
	return e.peers[node-Supervisor]
}

// credit bounds memory. A message larger than the whole bound takes all of it.
type credit struct {
	size int64
	free *semaphore.Weighted
}

func newCredit(size int64) *credit { return &credit{size, semaphore.NewWeighted(size)} }

func (c *credit) take(ctx context.Context, n int) error {
	return c.free.Acquire(ctx, min(int64(n), c.size))
}

func (c *credit) give(n int) { c.free.Release(min(int64(n), c.size)) }
