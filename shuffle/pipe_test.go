package shuffle

import (
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/layout"
)

const pipeSize = 64 << 10

func withPipe(use func(out, in int) error) error {
	var p [2]int
	if err := unix.Pipe2(p[:], unix.O_NONBLOCK|unix.O_CLOEXEC); err != nil {
		return err
	}
	defer unix.Close(p[0])
	defer unix.Close(p[1])
	return use(p[0], p[1])
}

// writeThroughPipe writes as the side door does, and checks that each call leaves the pipe empty.
func writeThroughPipe(h *Handle, v *layout.View, packed int64, p []byte) error {
	return withPipe(func(out, in int) error {
		for len(p) > 0 {
			n := must(unix.Write(in, p[:min(len(p), pipeSize)]))
			done, err := h.WriteFrom(v, packed, out, n)
			if _, empty := unix.Read(out, make([]byte, 1)); !errors.Is(empty, unix.EAGAIN) {
				return wrongError{fmt.Errorf("bytes were left in the pipe after %v", err)} //nolint:errorlint // only its text matters
			}
			if err != nil {
				return err
			}
			packed, p = packed+int64(done), p[done:]
		}
		return nil
	})
}

// readThroughPipe asks for more than the pipe holds, so that some of it overflows.
func readThroughPipe(h *Handle, v *layout.View, packed int64, p []byte) (total int, err error) {
	err = withPipe(func(out, in int) error {
		for n := 1; n > 0 && total < len(p); total += n {
			var piped int
			part := p[total:min(len(p), total+2*pipeSize)]
			if piped, n, err = h.ReadTo(v, packed+int64(total), in, part); err != nil {
				return err
			}
			clear(part[:piped])
			if err := readPipe(out, part[:piped]); err != nil {
				return wrongError{err}
			}
		}
		return nil
	})
	return total, err
}
