package checkpoint

import (
	"sync"
	"sync/atomic"

	"github.com/lexfs/lexfs/internal/checkpoint/home"
)

// A Header is a final name that is open for writing, under a rule with an offset. The home holds back
// publishing meanwhile, and afterwards gives what was written to the right dump. A nil Header does nothing.
type Header struct {
	mount   *Mount
	request home.HeaderRequest
	holders *holders
	closed  sync.Once
	settled atomic.Bool
}

// OpenHeader comes before any ordinary file is opened for writing. It returns nil unless the file has a header.
func (m *Mount) OpenHeader(path string, thread uint32) (*Header, error) {
	name, ok := m.config.Rules.MatchFile(path)
	if !ok || name.Array.Offset == 0 {
		return nil, nil
	}
	r := home.HeaderRequest{Target: m.target(name), Process: m.config.Processes.Describe(thread).ID()}
	if _, err := askHome(m, methodHeader, r); err != nil {
		return nil, m.explain(path, err)
	}
	return &Header{mount: m, request: r, holders: m.hold(path, r.Process.Pid)}, nil
}

// WrittenBy is as for a Block.
func (h *Header) WrittenBy(thread uint32) {
	if h != nil {
		h.mount.addHolder(h.holders, thread)
	}
}

// Close comes after each close(2) of a descriptor, with whether the file has been written.
func (h *Header) Close(thread uint32, wrote bool) error {
	// A shell that opens the file for another program may close it before that has begun.
	if h == nil || !wrote {
		return nil
	}
	if _, last := h.mount.closing(h.holders, thread); last {
		return h.Release(wrote)
	}
	return nil
}

// Release comes when the file is closed for good.
func (h *Header) Release(wrote bool) (err error) {
	if h != nil {
		h.closed.Do(func() {
			h.mount.unhold(h.holders)
			if wrote { // or a crash would find a good checkpoint in flight
				_ = h.mount.config.Node.SyncPath(h.holders.path) // an error sticks to the file
			}
			h.request.Close, h.request.Wrote = true, wrote
			_, err = askHome(h.mount, methodHeader, h.request)
			h.settled.Store(true)
		})
	}
	return err
}

// Settled reports whether the home has given what was written to its dump.
func (h *Header) Settled() bool { return h == nil || h.settled.Load() }
