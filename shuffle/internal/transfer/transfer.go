package transfer

import (
	"cmp"
	"errors"
	"sync"
	"time"

	"github.com/lexfs/lexfs/internal/counters"
	"github.com/lexfs/lexfs/layout"
	"github.com/lexfs/lexfs/shuffle/internal/meter"
	"github.com/lexfs/lexfs/shuffle/internal/proto"
)

// Transfer sorts fragments by owner and moves them. Transfers are reused, so that the path of a byte
// allocates nothing here.
type Transfer struct {
	route  *Route
	handle uint32
	cutter layout.Cutter
	shares []*share
	byNode map[int]*share
	pipe   int // where the bytes come from or go to, if not memory
	do     func(*share) error
	others sync.WaitGroup
}

var transfers = sync.Pool{New: func() any { return &Transfer{byNode: map[int]*share{}} }}

// Begin returns a transfer for one of the file's handles. It can be used many times until Done.
func (r *Route) Begin(handle uint32) *Transfer {
	t := transfers.Get().(*Transfer)
	t.route, t.handle = r, handle
	return t
}

// Done ends the transfer.
func (t *Transfer) Done() {
	t.reset()
	t.route = nil
	transfers.Put(t)
}

// Fit returns how many of n packed bytes one message can carry. A stride counts again for each extent at
// which it is cut.
func (t *Transfer) Fit(v *layout.View, packed int64, n int) int {
	return t.FitClaim(v, packed, min(n, proto.MaxPayload))
}

// FitClaim is Fit for a message that names bytes and does not carry them.
func (t *Transfer) FitClaim(v *layout.View, packed int64, n int) int {
	n = min(n, proto.MaxClaim)
	size := int(min(v.ShortestRun(), proto.MaxPayload)) * proto.MaxStrides
	for size < n {
		strides := int64(0)
		v.Walk(packed, int64(min(2*size, n)), func(s layout.Stride) {
			strides += min(1+(s.End()-1)/t.route.extent-s.Off/t.route.extent, s.Count)
		})
		if strides > proto.MaxStrides {
			break
		}
		size *= 2
	}
	return min(size, n)
}

// Cut returns the fragments of n packed bytes. They are good until the next Cut.
func (t *Transfer) Cut(v *layout.View, packed int64, n int) []layout.Fragment {
	return t.cutter.Cut(v, packed, int64(n), t.route.extent)
}

// Write sends each owner its share, all at once and straight from p, and waits for them.
func (t *Transfer) Write(flags proto.Flags, fragments []layout.Fragment, p []byte) error {
	return t.deal(flags, fragments, p).run((*share).write)
}

// Append writes one fragment, unless its owner has had a write that reaches past its start. It then
// returns the end of that write.
func (t *Transfer) Append(fragment []layout.Fragment, p []byte) (written bool, end int64, err error) {
	err = t.Write(proto.AtEnd, fragment, p)
	return !t.shares[0].notAtEnd, t.shares[0].end, err
}

// Read fills p.
func (t *Transfer) Read(flags proto.Flags, fragments []layout.Fragment, p []byte) error {
	return t.deal(flags, fragments, p).run((*share).read)
}

// End follows a Read or a Write, and returns the end of the furthest write that those owners have had.
func (t *Transfer) End() (end int64) {
	for _, s := range t.shares {
		end = max(end, s.end)
	}
	return end
}

// WriteFromPipe sends one fragment once. It returns how many bytes it has taken from the pipe, how many
// of those the owner has applied, and the end of the furthest write that the owner has had.
func (t *Transfer) WriteFromPipe(fragment []layout.Fragment, pipe int) (taken, applied int, end int64, err error) {
	t.pipe = pipe
	err = t.deal(0, fragment, nil).run((*share).writeFromPipe)
	s := t.shares[0]
	return s.piped, s.applied, s.end, err
}

// ReadToPipe is Read for one fragment. The bytes that the pipe has no room for go to their place in overflow.
func (t *Transfer) ReadToPipe(flags proto.Flags, fragment []layout.Fragment, pipe int, overflow []byte) (piped int, end int64, err error) {
	t.pipe = pipe
	err = t.deal(flags, fragment, overflow).run((*share).readToPipe)
	return t.shares[0].piped, t.shares[0].end, err
}

var errNotGranted = errors.New("the claim was not granted")

// Claim returns the owners that it asked, and whether every one has granted its part.
func (t *Transfer) Claim(serial uint64, fragments []layout.Fragment) (owners []int, granted bool) {
	for _, s := range t.deal(0, fragments, nil).shares {
		owners = append(owners, s.owner)
	}
	return owners, nil == t.run(func(s *share) error {
		granted, err := proto.Claim.Call(t.route.sender.wire, s.owner, proto.ClaimRequest{Serial: serial, Message: s.encode(0, s.Fragments)})
		if err == nil && !granted {
			return errNotGranted
		}
		return err
	})
}

func (t *Transfer) reset() {
	for _, s := range t.shares {
		clear(s.parts)
		delete(t.byNode, s.owner)
	}
	t.shares = t.shares[:0]
}

// deal starts afresh with these fragments. Their bytes lie in p, unless it is nil.
func (t *Transfer) deal(flags proto.Flags, fragments []layout.Fragment, p []byte) *Transfer {
	t.reset()
	i := t.route.info()
	for _, fr := range fragments {
		owner := i.Owner(fr.Extent)
		s := t.byNode[owner]
		if s == nil {
			s = t.newShare(owner)
			s.ID, s.Flags, s.Handle = i.ID, flags, t.handle
		}
		if s.Fragments = append(s.Fragments, fr); p != nil {
			s.parts = append(s.parts, p[fr.At:fr.At+fr.Len])
		}
	}
	return t
}

func (t *Transfer) newShare(owner int) *share {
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
func (t *Transfer) run(do func(*share) error) error {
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
	if len(t.shares) > 1 || t.shares[0].owner != t.route.sender.node {
		t.route.meter.Add(counters.Counters{}, began, meter.Exchanging)
	}
	return err
}
