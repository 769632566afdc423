package shuffle

import (
	"cmp"
	"sync"
	"time"

	"github.com/lexfs/lexfs/internal/counters"
	"github.com/lexfs/lexfs/internal/wire"
	"github.com/lexfs/lexfs/layout"
	"github.com/lexfs/lexfs/shuffle/internal/meter"
	"github.com/lexfs/lexfs/shuffle/internal/proto"
)

// transfer is the fragments of one read, write, batch or claim, sorted by owner. Transfers are reused,
// so that the path of a byte allocates nothing here.
type transfer struct {
	cutter layout.Cutter
	file   *file
	shares []*share
	byNode map[int]*share
	pipe   int // where the bytes come from or go to, if not memory
	do     func(*share) error
	others sync.WaitGroup
}

// share is what one owner gets.
type share struct {
	*transfer
	proto.Message
	owner int
	parts [][]byte // each fragment's packed bytes, in the caller's buffer
	head  []byte
	task  func() // runs the share beside others

	end      int64 // of the furthest write that the owner has had
	notAtEnd bool  // it refused an append
	piped    int   // bytes taken from the pipe, or put in it
	applied  int   // of those taken
	err      error
}

var transfers = sync.Pool{New: func() any { return &transfer{byNode: map[int]*share{}} }}

func newTransfer() *transfer { return transfers.Get().(*transfer) }

func (t *transfer) done() {
	t.reset()
	t.file = nil
	transfers.Put(t)
}

func (t *transfer) reset() {
	for _, s := range t.shares {
		clear(s.parts)
		delete(t.byNode, s.owner)
	}
	t.shares = t.shares[:0]
}

// deal starts afresh with these fragments. Their bytes lie in p, unless it is nil.
func (t *transfer) deal(h *Handle, flags proto.Flags, fragments []layout.Fragment, p []byte) {
	t.reset()
	t.file = h.file
	i := t.file.Info()
	for _, fr := range fragments {
		owner := i.Owner(fr.Extent)
		s := t.byNode[owner]
		if s == nil {
			s = t.newShare(owner)
			s.ID, s.Flags, s.Handle = i.ID, flags, h.id
		}
		if s.Fragments = append(s.Fragments, fr); p != nil {
			s.parts = append(s.parts, p[fr.At:fr.At+fr.Len])
		}
	}
}

func (t *transfer) newShare(owner int) *share {
	n := len(t.shares)
	if n == cap(t.shares) {
		t.shares = append(t.shares, nil)
	}
	if t.shares = t.shares[:n+1]; t.shares[n] == nil {
		s := &share{transfer: t}
		s.task = func() { s.err = t.do(s); t.others.Done() }
		t.shares[n] = s
	}
	s := t.shares[n]
	s.owner, s.Fragments, s.parts, s.end, s.notAtEnd, t.byNode[owner] = owner, s.Fragments[:0], s.parts[:0], 0, false, s
	return s
}

// run does every share at once.
func (t *transfer) run(do func(*share) error) error {
	began := time.Now()
	t.do = do
	t.others.Add(len(t.shares) - 1)
	for _, s := range t.shares[1:] {
		go s.task()
	}
	err := do(t.shares[0])
	t.others.Wait()
	for _, s := range t.shares[1:] {
		err = cmp.Or(err, s.err)
	}
	if len(t.shares) > 1 || t.shares[0].owner != t.file.node.cfg.Node {
		t.file.meter.Add(counters.Counters{}, began, meter.Exchanging)
	}
	return err
}

// encode returns the head of a message with some of the share's fragments.
func (s *share) encode(flags proto.Flags, fragments []layout.Fragment) []byte {
	m := proto.Message{ID: s.ID, Flags: flags, Handle: s.Handle, Fragments: fragments}
	s.head = m.Encode(s.head[:0])
	return s.head
}

// write sends the share. The owner stops short if the connection is lost or it has no memory, and the
// rest is then sent again from that byte.
func (s *share) write() error {
	f, method := s.file, proto.Write
	if s.Flags&proto.Batched != 0 {
		method = proto.WriteBatch
	}
	for flags, fragments, parts := s.Flags, s.Fragments, s.parts; len(fragments) > 0; {
		count, mayWait, err := s.makeRoom(fragments)
		if err != nil {
			return err
		}
		reply, err := method.Send(f.node.cfg.Wire, s.owner, s.encode(flags|mayWait, fragments[:count]), parts[:count])
		done := s.account(reply)
		if err != nil {
			return err
		}
		if s.notAtEnd = flags&proto.AtEnd != 0 && done == 0 && s.end > fragments[0].Extent*f.extent+fragments[0].Runs[0].Off; s.notAtEnd {
			return nil
		} else if done > 0 {
			flags &^= proto.AtEnd
		}
		for ; count > 0 && done >= fragments[0].Len; count-- {
			done, fragments, parts = done-fragments[0].Len, fragments[1:], parts[1:]
		}
		if count > 0 {
			f.crowded.Store(true)
			fragments[0], parts[0] = proto.After(fragments[0], done), parts[0][done:]
		}
	}
	return nil
}

// makeRoom returns how many of some fragments to send now, and with which flag. While owners are short
// of memory a sender asks for room first, one fragment at a time. So it waits without a connection,
// which the fragments that will free the memory may need.
func (s *share) makeRoom(fragments []layout.Fragment) (count int, flags proto.Flags, err error) {
	f := s.file
	if s.owner == f.node.cfg.Node {
		return len(fragments), proto.MayWait, nil
	}
	if !f.crowded.Load() {
		return len(fragments), 0, nil
	}
	ample, err := ask(f.node.cfg.Wire, s.owner, f.id, proto.Reserve, proto.Room{Extent: fragments[0].Extent, Len: int(fragments[0].End())})
	if ample {
		f.crowded.Store(false)
	}
	return 1, proto.MayWait, err
}

// account takes in an owner's reply to a write, and returns how many bytes it has applied.
func (s *share) account(reply wire.Reply) int {
	f := s.file
	s.end = reply[1]
	if f.noteWrittenTo(s.owner); s.owner != f.node.cfg.Node {
		f.node.sentTo[s.owner].Add(reply[0])
		f.sent.Add(reply[0])
	}
	return int(reply[0])
}

func (s *share) read() error {
	reply, err := proto.Read.Fetch(s.file.node.cfg.Wire, s.owner, s.encode(s.Flags, s.Fragments), s.parts)
	s.end = reply[1]
	return err
}

// furthest returns the end of the furthest write that the transfer's owners have had.
func (t *transfer) furthest() (end int64) {
	for _, s := range t.shares {
		end = max(end, s.end)
	}
	return end
}
