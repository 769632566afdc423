package shuffle

import (
	"errors"
	"io"

	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/internal/parallel"
	"github.com/lexfs/lexfs/internal/wire"
	"github.com/lexfs/lexfs/layout"
	"github.com/lexfs/lexfs/shuffle/internal/proto"
)

// A pipe gives up its bytes in order, so its fragments go to their owners one after another. Past
// maxPiped fragments those round trips cost more than copying the bytes out and sending them at once.
const maxPiped = 6

// cutForPipe returns the fragments of n packed bytes, or nil if they are better moved through memory.
func (t *transfer) cutForPipe(f *file, v *layout.View, packed int64, n int) []layout.Fragment {
	if chunkOf(v, packed, n) < n {
		return nil
	}
	if fragments := t.cutter.Cut(v, packed, int64(n), f.extent); len(fragments) <= maxPiped {
		return fragments
	}
	return nil
}

// WriteFrom is Write for n bytes, 1 MiB at most, that are all in a pipe already. When it returns, all n
// have been taken from the pipe and nothing refers to their pages. If done is less than n with no error,
// a lost connection or a wait for memory cut the write short, and the caller supplies the rest again.
func (h *Handle) WriteFrom(v *layout.View, packed int64, pipe int, n int) (done int, err error) {
	if n > proto.MaxPayload {
		return 0, unix.EINVAL
	}
	inPipe := n
	defer func() {
		if inPipe > 0 {
			chunk := getChunk(proto.MaxPayload)
			err = errors.Join(err, readPipe(pipe, (*chunk)[:inPipe]))
			putChunk(chunk)
		}
	}()
	if err := checkRange(v, packed, n); err != nil {
		return 0, err
	}
	return h.write(n, v != layout.Identity, func(t *transfer) (done int, err error) {
		f := h.file
		fragments := t.cutForPipe(f, v, packed, n)
		if fragments == nil {
			chunk := getChunk(proto.MaxPayload)
			defer putChunk(chunk)
			inPipe = 0
			if err := readPipe(pipe, (*chunk)[:n]); err != nil {
				return 0, err
			}
			return n, h.writeNow(t, v, packed, (*chunk)[:n])
		}
		h.out.deliver()
		for t.pipe = pipe; len(fragments) > 0; fragments = fragments[1:] {
			t.deal(h, 0, fragments[:1], nil)
			err := t.run((*share).writeFromPipe)
			s := t.shares[0]
			if inPipe, done = inPipe-s.piped, done+s.applied; err != nil || s.applied < fragments[0].Len {
				return done, err
			}
			f.reached(&fragments[0])
		}
		return done, nil
	})
}

func (s *share) writeFromPipe() error {
	f := s.file
	s.piped, s.applied = 0, 0
	_, mayWait, err := s.makeRoom(s.Fragments)
	if err != nil {
		return err
	}
	s.piped = s.Fragments[0].Len
	reply, err := proto.Write.SendPipe(f.node.cfg.Wire, s.owner, s.encode(mayWait, s.Fragments), s.pipe, s.piped)
	if s.applied = s.account(reply); s.applied < s.piped {
		f.crowded.Store(true)
		parallel.Raise(&f.size, s.end) // the part that was applied may have made the file longer
	}
	if errors.Is(err, wire.ErrNotSent) {
		return nil
	}
	return err
}

func readPipe(pipe int, p []byte) error {
	for len(p) > 0 {
		n, err := unix.Read(pipe, p)
		if n > 0 {
			p = p[n:]
		} else if !errors.Is(err, unix.EINTR) {
			return errors.Join(io.ErrUnexpectedEOF, err)
		}
	}
	return nil
}

// ReadTo is Read for len(overflow) bytes, 1 MiB at most. Of the n that it returns, the first piped are in
// the pipe and the rest in overflow[piped:n]. It never waits for the pipe's reader.
func (h *Handle) ReadTo(v *layout.View, packed int64, pipe int, overflow []byte) (piped, n int, err error) {
	n, err = h.read(v, packed, len(overflow), func(wanted int) (int, error) {
		f, t := h.file, newTransfer()
		defer t.done()
		var fragments []layout.Fragment
		if n := f.within(v, packed, wanted); n > 0 {
			fragments = t.cutForPipe(f, v, packed, n)
		}
		at := 0
		for t.pipe = pipe; len(fragments) > 0 && piped == at; fragments = fragments[1:] {
			t.deal(h, readFlags(v), fragments[:1], overflow)
			if err := t.run((*share).readToPipe); err != nil {
				return 0, err
			}
			piped, at = piped+t.shares[0].piped, at+fragments[0].Len
			parallel.Raise(&f.size, t.furthest())
		}
		rest, err := h.fetch(v, packed+int64(at), overflow[at:wanted], readFlags(v))
		return at + rest, err
	})
	return piped, n, err
}

func (s *share) readToPipe() (err error) {
	var reply wire.Reply
	s.piped, reply, err = proto.Read.FetchPipe(s.file.node.cfg.Wire, s.owner, s.encode(s.Flags, s.Fragments), s.pipe, s.parts[0])
	s.end = reply[1]
	return err
}
