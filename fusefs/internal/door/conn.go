package door

import (
	"net"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

// conn is one connection, which carries one transfer at a time. One goroutine reads it, and each lane has
// another, which takes pieces in turn with the rest.
type conn struct {
	door   *Door
	socket *net.UnixConn
	gone   chan struct{} // closed when nothing more will be read
	begin  chan struct{} // each value sets one lane to work on the transfer
	busy   atomic.Bool   // from a request until just before its answer

	// turn is held while a lane waits for a pipe. So pieces begin in order, and the pool's queue has one
	// place for each rank.
	turn sync.Mutex

	mu      sync.Mutex // taken after turn
	request message
	next    int64 // where the next piece begins
	end     int64 // the size of the transfer, or where a piece stopped short
	working int   // lanes
}

type lane struct {
	*conn
	id    uint32
	ready chan struct{}
	out   [messageSize]byte
}

// serve closes the socket only when no piece is under way: the rank may then reuse its buffer.
func (c *conn) serve() {
	defer c.socket.Close()
	c.gone, c.begin = make(chan struct{}), make(chan struct{}, lanes)
	var all [lanes]lane
	var running sync.WaitGroup
	for id := range all {
		all[id] = lane{conn: c, id: uint32(id), ready: make(chan struct{}, 1)}
		running.Go(all[id].run)
	}
	if _, err := c.socket.Write((&message{kind: kindHello, ticket: c.door.proof}).encode(new([messageSize]byte))); err == nil {
		c.listen(&all)
	}
	c.interrupt()
	close(c.gone)
	close(c.begin)
	running.Wait()
}

// interrupt ends every wait on the socket.
func (c *conn) interrupt() { _ = c.socket.SetDeadline(time.Unix(1, 0)) } // it fails only once closed

// listen returns when the rank hangs up or breaks the protocol.
func (c *conn) listen(all *[lanes]lane) {
	packet := make([]byte, messageSize+1) // so that a longer one shows
	for {
		n, err := c.socket.Read(packet)
		if err != nil {
			return
		}
		switch m, ok := parse(packet[:n]); {
		case !ok:
			return
		case m.kind == kindReady:
			select {
			case all[m.tag].ready <- struct{}{}:
			default:
				return
			}
		case c.busy.Swap(true):
			return
		default:
			c.start(m)
		}
	}
}

func (c *conn) start(request message) {
	// More lanes than processors would only add connections to the owners.
	working := min(int(min((request.n-1)/maxPiece+1, lanes)), max(runtime.NumCPU(), 2))
	c.mu.Lock()
	c.request, c.next, c.end, c.working = request, 0, request.n, working
	c.mu.Unlock()
	for range working {
		c.begin <- struct{}{}
	}
}

// piece is a part of a transfer, and the pipe that carries it.
type piece struct {
	*pipe
	request message
	at      int64 // from the start of the transfer
	n       int
}

func (l *lane) run() {
	for range l.begin {
		for p, ok := l.claim(); ok; p, ok = l.claim() {
			move := l.read
			if p.request.kind == kindWrite {
				move = l.write
			}
			done, clean := move(p)
			l.door.moved.Add(int64(done))
			l.door.pipes.put(p.pipe, clean)
			if done < p.n {
				l.stopAt(p.at + int64(done))
			}
		}
		if moved, last := l.leave(); last {
			l.busy.Store(false)
			l.send(message{kind: kindDone, n: moved}, nil)
		}
	}
}

// claim returns the next piece, unless there is none or it can have no pipe.
func (c *conn) claim() (p piece, ok bool) {
	c.turn.Lock()
	defer c.turn.Unlock()
	c.mu.Lock()
	p = piece{request: c.request, at: c.next}
	// Each page, or part of one, takes a slot of the pipe. So pieces end where the rank's pages do.
	p.n = int(min(maxPiece-(p.at+int64(p.request.tag))%maxPiece, c.end-p.at))
	c.mu.Unlock()
	if p.n <= 0 {
		return p, false
	}
	if p.pipe = c.door.pipes.take(c.gone); p.pipe == nil {
		return p, false
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.next += int64(p.n)
	return p, true
}

func (c *conn) stopAt(at int64) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.end = min(c.end, at)
}

// leave takes a lane off the transfer. The last one learns how much of it has been moved.
func (c *conn) leave() (moved int64, last bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.working--
	return min(c.next, c.end), c.working == 0
}

// write returns how much of a piece was written, and whether its pipe can be used again.
func (l *lane) write(p piece) (done int, clean bool) {
	for done < p.n { // a lost connection uses up the pipe's bytes, and the rank supplies them again
		at, n := p.at+int64(done), p.n-done
		if !l.lend(p.pipe, at, n) || !p.holds(n) {
			return done, false
		}
		written, err := l.door.files.WriteFrom(p.request.ticket, p.request.at+at, p.r, n)
		if err != nil {
			return done, false
		}
		done += written
	}
	return done, true
}

// read returns how much of a piece the rank has taken, and whether its pipe can be used again.
func (l *lane) read(p piece) (done int, clean bool) {
	piped, n, err := l.door.files.ReadTo(p.request.ticket, p.request.at+p.at, p.w, p.overflow[:p.n])
	for ; err == nil && done < n; done, piped = done+piped, 0 {
		if piped == 0 {
			piped, err = unix.Write(p.w, p.overflow[done:n])
		}
		if err != nil || !l.lend(p.pipe, p.at+int64(done), piped) || !p.holds(0) {
			return done, false
		}
	}
	return done, err == nil
}

// lend hands the rank a pipe, and waits until it has done what it can with it.
func (l *lane) lend(p *pipe, at int64, n int) bool {
	if !l.send(message{kind: kindPiece, tag: l.id, at: at, n: int64(n)}, p.rights) {
		return false
	}
	select {
	case <-l.ready:
		return true
	case <-l.gone:
		return false
	}
}

// send ends the connection if it fails, since the rank would wait for ever.
func (l *lane) send(m message, rights []byte) bool {
	_, _, err := l.socket.WriteMsgUnix(m.encode(&l.out), rights, nil)
	if err != nil {
		l.interrupt()
	}
	return err == nil
}
