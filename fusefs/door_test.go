package fusefs

import (
	"errors"
	"testing"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/fusefs/internal/door"
)

// tryTicket writes a byte and reads it back.
func tryTicket(t *testing.T, fs *filesystem, ticket door.Ticket) (wrote, read bool) {
	t.Helper()
	var ends [2]int
	must(t, unix.Pipe2(ends[:], unix.O_NONBLOCK))
	defer unix.Close(ends[0])
	defer unix.Close(ends[1])
	_, err := unix.Write(ends[1], []byte{7})
	must(t, err)
	done, writeErr := ticketed{fs}.WriteFrom(ticket, 0, ends[0], 1)
	_, n, readErr := ticketed{fs}.ReadTo(ticket, 0, ends[1], make([]byte, 1))
	for _, err := range []error{writeErr, readErr} {
		if err != nil && !errors.Is(err, unix.EBADF) {
			t.Fatal(err)
		}
	}
	return done == 1, n == 1
}

func TestATicketGivesWhatItsDescriptorDoes(t *testing.T) {
	fs := unmounted(t, nil)
	node := create(t, fs, "file").NodeId
	open := func(flags uint32) *handle {
		var out fuse.OpenOut
		expect(t, "open", fs.Open(nil, &fuse.OpenIn{InHeader: header(node, 1), Flags: flags}, &out), fuse.OK)
		return fs.handles.get(out.Fh)
	}
	check := func(what string, ticket door.Ticket, mayWrite, mayRead bool) {
		t.Helper()
		if wrote, read := tryTicket(t, fs, ticket); wrote != mayWrite || read != mayRead {
			t.Errorf("%s: wrote %v and read %v", what, wrote, read)
		}
	}
	h := open(unix.O_RDWR)
	check("no token yet", door.Ticket{byte(h.fh)}, false, false)
	ticket := h.ticket(1)
	check("read and write", ticket, true, true)
	check("read only", open(unix.O_RDONLY).ticket(1), false, true)
	check("write only", open(unix.O_WRONLY).ticket(1), true, false)
	check("append only", open(unix.O_RDWR|unix.O_APPEND).ticket(1), false, true)
	for _, at := range []int{0, 3, ticketToken, len(ticket) - 1} {
		forged := ticket
		forged[at] ^= 2
		check("forged", forged, false, false)
	}

	expect(t, "close", fs.Flush(nil, &fuse.FlushIn{InHeader: header(node, 1), Fh: h.fh}), fuse.OK)
	check("after a close", ticket, false, false)
	ticket = h.ticket(1)
	check("through a duplicate", ticket, true, true)
	fs.Release(nil, &fuse.ReleaseIn{Fh: h.fh})
	open(unix.O_RDWR).ticket(1)
	check("after another open took the number", ticket, false, false)
}

func TestAHandleOutlastsItsPieces(t *testing.T) {
	fs := unmounted(t, nil)
	h := fs.handles.get(create(t, fs, "file").Fh)
	if (ticketed{fs}).enter(h.ticket(1), unix.O_RDONLY) != h {
		t.Fatal("the ticket was refused")
	}
	released := make(chan struct{}, 1)
	go func() {
		fs.Release(nil, &fuse.ReleaseIn{Fh: h.fh})
		released <- struct{}{}
	}()
	// A release that waits keeps new pieces out.
	for len(released) == 0 && h.admission.inUse.TryRLock() {
		h.admission.inUse.RUnlock()
	}
	if fs.handles.get(h.fh) != h {
		t.Error("the handle was released under a piece")
	}
	h.admission.inUse.RUnlock()
	<-released
}
