package shuffle

import (
	"errors"
	"io"

	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/internal/parallel"
	"github.com/lexfs/lexfs/layout"
	"github.com/lexfs/lexfs/shuffle/internal/budget"
	"github.com/lexfs/lexfs/shuffle/internal/proto"
	"github.com/lexfs/lexfs/shuffle/internal/transfer"
)

// A pipe gives up its bytes in order, so its fragments go to their owners one after another. Past
// maxPiped fragments those round trips cost more than copying the bytes out and sending them at once.
const maxPiped = 6

// cutForPipe returns the fragments of n packed bytes, or nil if they are better moved through memory.
func cutForPipe(t *transfer.Transfer, v *layout.View, packed int64, n int) []layout.Fragment {
	if t.Fit(v, packed, n) < n {
		return nil
	}
	if fragments := t.Cut(v, packed, n); len(fragments) <= maxPiped {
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
			chunk := budget.GetChunk(proto.MaxPayload)
			err = errors.Join(err, readPipe(pipe, (*chunk)[:inPipe]))
			budget.PutChunk(chunk)
		}
	}()
	if err := checkRange(v, packed, n); err != nil {
		return 0, err
	}
	return h.write(n, v != layout.Identity, func(t *transfer.Transfer) (done int, err error) {
		f := h.file
		fragments := cutForPipe(t, v, packed, n)
		if fragments == nil {
			chunk := budget.GetChunk(proto.MaxPayload)
			defer budget.PutChunk(chunk)
			inPipe = 0
			if err := readPipe(pipe, (*chunk)[:n]); err != nil {
				return 0, err
			}
			return n, h.writeNow(t, v, packed, (*chunk)[:n])
		}
		h.out.deliver()
		for ; len(fragments) > 0; fragments = fragments[1:] {
			taken, applied, end, err := t.WriteFromPipe(fragments[:1], pipe)
			parallel.Raise(&f.size, end) // even a part that was applied may have made the file longer
			if inPipe, done = inPipe-taken, done+applied; err != nil || applied < fragments[0].Len {
				return done, err
			}
		}
		return done, nil
	})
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
		f, t := h.file, h.newTransfer()
		defer t.Done()
		var fragments []layout.Fragment
		if n := f.within(v, packed, wanted); n > 0 {
			fragments = cutForPipe(t, v, packed, n)
		}
		at := 0
		for ; len(fragments) > 0 && piped == at; fragments = fragments[1:] {
			n, end, err := t.ReadToPipe(readFlags(v), fragments[:1], pipe, overflow)
			if err != nil {
				return 0, err
			}
			piped, at = piped+n, at+fragments[0].Len
			parallel.Raise(&f.size, end)
		}
		rest, err := h.fetch(v, packed+int64(at), overflow[at:wanted], readFlags(v))
		return at + rest, err
	})
	return piped, n, err
}
