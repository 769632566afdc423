package shuffle

import (
	"errors"
	"sync"
	"time"

	"github.com/lexfs/lexfs/internal/wire"
	"github.com/lexfs/lexfs/layout"
)

// transfer is the fragments of one read, write or batch, sorted by owner. Transfers are reused, so that
// the path of a byte allocates nothing here.
type transfer struct {
	cutter layout.Cutter
	shares []share
	byNode map[int]int // the index in shares
	others sync.WaitGroup
}

// share is what one owner gets.
type share struct {
	owner int
	message
	parts [][]byte // each fragment's packed bytes, in the caller's buffer
	head  []byte
	high  int64
	err   error
}

var transfers = sync.Pool{New: func() any { return &transfer{byNode: map[int]int{}} }}

func newTransfer() *transfer { return transfers.Get().(*transfer) }

func (t *transfer) done() {
	t.reset()
	transfers.Put(t)
}

func (t *transfer) reset() {
	for i := range t.shares {
		clear(t.shares[i].parts)
		delete(t.byNode, t.shares[i].owner)
	}
	t.shares = t.shares[:0]
}

// deal starts afresh with these fragments, whose bytes lie in p.
func (t *transfer) deal(f *file, handle, session uint32, fragments []layout.Fragment, p []byte) {
	t.reset()
	for _, cut := range fragments {
		t.add(f, fragment{cut, handle, session}, p)
	}
}

func (t *transfer) add(f *file, fr fragment, p []byte) {
	owner := f.info().Placement.Owner(fr.Extent)
	i, ok := t.byNode[owner]
	if !ok {
		if i = len(t.shares); i == cap(t.shares) {
			t.shares = append(t.shares, share{})
		}
		t.shares, t.byNode[owner] = t.shares[:i+1], i
		s := &t.shares[i]
		*s = share{owner: owner, message: message{id: f.id, fragments: s.fragments[:0]}, parts: s.parts[:0], head: s.head}
	}
	s := &t.shares[i]
	s.fragments, s.parts = append(s.fragments, fr), append(s.parts, p[fr.At:fr.At+fr.Len])
}

// run does every share at once.
func (t *transfer) run(f *file, do func(*share, *file) error) (err error) {
	if len(t.shares) > 1 || t.shares[0].owner != f.node.cfg.Node {
		defer f.tally.add(Counters{}, time.Now(), exchanging)
	}
	for i := range t.shares[1:] {
		s := &t.shares[i+1]
		t.others.Go(func() { s.err = do(s, f) })
	}
	t.shares[0].err = do(&t.shares[0], f)
	t.others.Wait()
	for i := range t.shares {
		if err == nil {
			err = t.shares[i].err
		}
	}
	return err
}

func (t *transfer) write(f *file) error { return t.run(f, (*share).write) }

// writeAtEnd writes the transfer's one fragment unless its owner has bytes past its start, up to high.
func (t *transfer) writeAtEnd(f *file) (high int64, applied bool, err error) {
	s := &t.shares[0]
	s.flags = flagAtEnd | flagInsist
	if err = s.write(f); errors.Is(err, errNotAtEnd) {
		return s.high, false, nil
	}
	return s.high, err == nil, err
}

var errNotAtEnd = errors.New("the file has grown")

func (s *share) write(f *file) error {
	m, parts := s.message, s.parts
	for {
		out, err := s.send(f, &m, parts)
		if s.high = out.high; err != nil || out.done == len(m.fragments) {
			return err
		}
		if m.flags&flagAtEnd != 0 {
			return errNotAtEnd
		}
		// The owner let go of the payload while it waited for memory, and has some now.
		m.fragments, parts, m.flags = m.fragments[out.done:], parts[out.done:], flagInsist
	}
}

func (s *share) send(f *file, m *message, parts [][]byte) (outcome, error) {
	n := f.node
	if s.owner == n.cfg.Node {
		return f.apply(s.owner, m, payload{parts: parts}, nil)
	}
	s.head = m.encode(s.head[:0])
	head, _, err := n.cfg.Wire.Call(wire.Call{To: s.owner, Method: methodWrite, Head: s.head, Payload: parts})
	if err != nil {
		return outcome{}, err
	}
	sent := int64((&payload{parts: parts}).len())
	n.sentTo[s.owner].Add(sent)
	f.tally.sent.Add(sent)
	return decodeOutcome(head, len(m.fragments))
}

// read fills the transfer's parts, and returns the end of the furthest write that its owners have had.
func (t *transfer) read(f *file, flags byte) (high int64, err error) {
	for i := range t.shares {
		t.shares[i].flags = flags
	}
	err = t.run(f, (*share).read)
	for i := range t.shares {
		high = max(high, t.shares[i].high)
	}
	return high, err
}

func (s *share) read(f *file) (err error) {
	n := f.node
	if s.owner == n.cfg.Node {
		for i := 0; i < len(s.parts) && err == nil; i++ {
			err = f.fetch(&s.fragments[i], s.flags, s.parts[i])
		}
		s.high = f.owned.high.Load()
		return err
	}
	s.head = s.encode(s.head[:0])
	head, got, err := n.cfg.Wire.Call(wire.Call{To: s.owner, Method: methodRead, Head: s.head, Into: s.parts})
	if err != nil {
		return err
	}
	if got != (&payload{parts: s.parts}).len() {
		return errMalformed
	}
	out, err := decodeOutcome(head, len(s.fragments))
	s.high = out.high
	return err
}
