package door

import (
	"bytes"
	"crypto/rand"
	"errors"
	"io"
	"math"
	"os"
	"sync"
	"sync/atomic"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"
)

// These tests play the rank, to stop where they like. test/faults runs the interposer's own end.

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// memoryFile is the one file behind a test's door.
type memoryFile struct {
	most   int   // that one call moves through the pipe
	failAt int64 // calls that reach this offset fail
	calls  atomic.Int64

	mu   sync.Mutex
	data []byte
	lost []byte
}

func newFile(size int) *memoryFile {
	return &memoryFile{data: make([]byte, size), lost: make([]byte, maxPiece), most: maxPiece, failAt: math.MaxInt64}
}

func (f *memoryFile) WriteFrom(_ Ticket, packed int64, pipe, n int) (int, error) {
	f.calls.Add(1)
	f.mu.Lock()
	defer f.mu.Unlock()
	if packed+int64(n) > f.failAt {
		return 0, unix.EIO
	}
	if got, err := unix.Read(pipe, f.lost); got != n {
		return 0, errors.Join(err, io.ErrUnexpectedEOF)
	}
	return copy(f.data[packed:], f.lost[:min(n, f.most)]), nil
}

func (f *memoryFile) ReadTo(_ Ticket, packed int64, pipe int, overflow []byte) (piped, n int, err error) {
	f.calls.Add(1)
	f.mu.Lock()
	defer f.mu.Unlock()
	found := f.data[min(int(packed), len(f.data)):min(int(packed)+len(overflow), len(f.data))]
	if piped, err = unix.Write(pipe, found[:min(len(found), f.most)]); err != nil || packed+int64(len(overflow)) > f.failAt {
		return 0, 0, unix.EIO
	}
	return piped, piped + copy(overflow[piped:], found[piped:]), nil
}

// open gives the door an allowance of its own, so that no other process can leave it without pipes.
func open(t *testing.T, f Files, user, shares int) *Door {
	d, err := Open(f, uint32(user), 100)
	must(t, err)
	d.pipes.mu.Lock()
	d.pipes.prefix, d.pipes.shares = "@lexfs-test-"+rand.Text(), shares
	d.pipes.mu.Unlock()
	t.Cleanup(d.Close)
	return d
}

type rank struct {
	t       *testing.T
	socket  int
	packet  [messageSize]byte
	control []byte
}

func connect(t *testing.T, d *Door) *rank {
	pass := d.Pass(Ticket{})
	socket, err := unix.Socket(unix.AF_UNIX, unix.SOCK_SEQPACKET, 0)
	must(t, err)
	t.Cleanup(func() { closeAll(socket) })
	must(t, unix.Connect(socket, &unix.SockaddrUnix{Name: "@" + string(pass[:nameSize])}))
	return &rank{t: t, socket: socket, control: make([]byte, unix.CmsgSpace(8))}
}

func enter(t *testing.T, d *Door) *rank {
	r := connect(t, d)
	if hello, _ := r.receive(); hello != (message{kind: kindHello, ticket: d.proof}) {
		t.Fatalf("greeted with %+v", hello)
	}
	return r
}

func (r *rank) send(m message) {
	_, err := unix.Write(r.socket, m.encode(&r.packet))
	must(r.t, err)
}

// receive returns the zero message once the door has hung up. Unlike unix.Recvmsg, it does not allocate.
func (r *rank) receive() (m message, ends [2]int32) {
	body := unix.Iovec{Base: &r.packet[0], Len: messageSize}
	packet := unix.Msghdr{Iov: &body, Iovlen: 1, Control: &r.control[0]}
	packet.SetControllen(len(r.control))
	if n, _, _ := unix.Syscall(unix.SYS_RECVMSG, uintptr(r.socket), uintptr(unsafe.Pointer(&packet)), 0); n != messageSize {
		return m, ends
	}
	if packet.Controllen > 0 {
		ends = *(*[2]int32)(unsafe.Pointer(&r.control[unix.CmsgLen(0)]))
	}
	return decode(&r.packet), ends
}

// answer moves all that it can between a pipe and p.
func (r *rank) answer(k kind, piece message, ends [2]int32, p []byte) {
	if k == kindWrite {
		iov := [1]unix.Iovec{{Base: &p[0]}}
		iov[0].SetLen(len(p))
		_, _ = unix.Vmsplice(int(ends[1]), iov[:], unix.SPLICE_F_NONBLOCK) // the door sees what is missing
	} else {
		_, _ = unix.Read(int(ends[0]), p)
	}
	closeAll(int(ends[0]), int(ends[1]))
	r.send(message{kind: kindReady, tag: piece.tag})
}

func (r *rank) transfer(k kind, at int64, p []byte) int {
	r.send(message{kind: k, at: at, n: int64(len(p)), tag: uint32(uintptr(unsafe.Pointer(&p[0])) % uintptr(os.Getpagesize()))})
	for {
		m, ends := r.receive()
		if m.kind != kindPiece {
			return int(m.n)
		}
		r.answer(k, m, ends, p[m.at:][:m.n])
	}
}

func random(n int) []byte {
	p := make([]byte, n)
	rand.Read(p)
	return p
}

// A small most makes each write need its bytes again, and each read overflow.
func TestBytesArrive(t *testing.T) {
	source := random(6 * maxPiece)
	for _, most := range []int{maxPiece, 300_001} {
		f := newFile(len(source))
		f.most = most
		d := open(t, f, os.Geteuid(), 16)
		r, moved := enter(t, d), 0
		for _, skew := range []int{0, 1, 4095} {
			for _, n := range []int{1, maxPiece, 5*maxPiece + 7} {
				want, got := source[skew:][:n], make([]byte, n)
				if wrote, read := r.transfer(kindWrite, 13, want), r.transfer(kindRead, 13, got); wrote != n || read != n || !bytes.Equal(got, want) {
					t.Fatalf("%d bytes at %d in a page, %d at a time: wrote %d and read %d, or the wrong ones", n, skew, most, wrote, read)
				}
				moved += 2 * n
			}
		}
		if d.Moved() != int64(moved) {
			t.Errorf("counted %d bytes of %d", d.Moved(), moved)
		}
	}
}

func TestATransferStopsAtTheFirstPieceThatIsShort(t *testing.T) {
	f := newFile(8 * maxPiece)
	r, p := enter(t, open(t, f, os.Geteuid(), 16)), random(8*maxPiece)
	if n := r.transfer(kindRead, 5*maxPiece+9, p); n != 3*maxPiece-9 {
		t.Errorf("read %d bytes at the end of the file", n)
	}
	f.mu.Lock()
	f.failAt = 2*maxPiece + 9
	f.mu.Unlock()
	for _, k := range []kind{kindWrite, kindRead} {
		if n := r.transfer(k, 0, p); n != 2*maxPiece {
			t.Errorf("request %d moved %d bytes before an error", k, n)
		}
	}
	want, got := random(2*maxPiece), make([]byte, 2*maxPiece)
	if r.transfer(kindWrite, 0, want)+r.transfer(kindRead, 0, got) != 4*maxPiece || !bytes.Equal(got, want) {
		t.Error("what the failed pieces left in their pipes came back")
	}
}

func TestAHalfFilledPipeIsThrownAway(t *testing.T) {
	f := newFile(maxPiece)
	d := open(t, f, os.Geteuid(), 1)
	r := enter(t, d)
	r.send(message{kind: kindWrite, n: 1000})
	piece, ends := r.receive()
	r.answer(kindWrite, piece, ends, random(999))
	if m, _ := r.receive(); m != (message{kind: kindDone}) || f.calls.Load() != 0 {
		t.Errorf("got %+v after %d writes", m, f.calls.Load())
	}
	want, got := random(1000), make([]byte, 1000)
	if r.transfer(kindWrite, 0, want)+r.transfer(kindRead, 0, got) != 2000 || !bytes.Equal(got, want) {
		t.Error("the next transfer did not get an empty pipe")
	}
}

func TestAStoppedRankHoldsUpNobody(t *testing.T) {
	d := open(t, newFile(maxPiece), os.Geteuid(), 1)
	stopped := enter(t, d)
	stopped.send(message{kind: kindWrite, n: 8 * maxPiece})
	_, ends := stopped.receive()
	defer closeAll(int(ends[0]), int(ends[1]))
	if n := enter(t, d).transfer(kindWrite, 0, random(10)); n != 0 {
		t.Errorf("%d bytes went without a pipe", n)
	}
	d.Close()
	if m, _ := stopped.receive(); m != (message{}) || d.pipes.count != 0 {
		t.Errorf("closing sent %+v and left %d pipes", m, d.pipes.count)
	}
}

func TestOtherUsersAreTurnedAway(t *testing.T) {
	if m, _ := connect(t, open(t, newFile(1), os.Geteuid()+1, 1)).receive(); m != (message{}) {
		t.Errorf("got %+v", m)
	}
}

func TestARankThatBreaksTheProtocolIsHungUpOn(t *testing.T) {
	d := open(t, newFile(1), os.Geteuid(), 16)
	for _, sent := range [][]message{
		{{kind: kindDone}},
		{{kind: kindReady, tag: lanes}},
		{{kind: kindReady}, {kind: kindReady}},
		{{kind: kindWrite, at: math.MaxInt64, n: 1}},
		{{kind: kindWrite, n: 1}, {kind: kindWrite, n: 1}},
	} {
		r := enter(t, d)
		for _, m := range sent {
			r.send(m)
		}
		for m, ends := r.receive(); m != (message{}); m, ends = r.receive() {
			if m.kind != kindPiece {
				t.Fatalf("%+v was answered with %+v", sent, m)
			}
			closeAll(int(ends[0]), int(ends[1]))
		}
	}
}

func TestDaemonsShareOneAllowance(t *testing.T) {
	const shares = 16
	prefix, total := "@lexfs-test-"+rand.Text(), 0
	for daemon := range 8 {
		p, taken := newPool(), 0
		p.mu.Lock()
		p.prefix, p.shares = prefix, shares
		p.mu.Unlock()
		for lent, _ := p.takeNow(); lent != nil; lent, _ = p.takeNow() {
			defer lent.close()
			taken++
		}
		if total += taken; total > shares || daemon < 4 && taken == 0 {
			t.Fatalf("daemon %d got %d pipes, which makes %d", daemon, taken, total)
		}
	}
}

func TestPiecesDoNotAllocate(t *testing.T) {
	const pieces = 8
	r, p := enter(t, open(t, newFile(pieces*maxPiece), os.Geteuid(), 16)), random(pieces*maxPiece)
	fewest := math.Inf(1)
	for try := 0; try < 50 && fewest > 0; try++ {
		fewest = min(fewest, testing.AllocsPerRun(1, func() { r.transfer(kindWrite, 0, p); r.transfer(kindRead, 0, p) }))
	}
	if fewest > 0 {
		t.Errorf("%d pieces allocate %v times", 2*pieces, fewest)
	}
}

func FuzzParse(f *testing.F) {
	for _, m := range []message{{kind: kindWrite, tag: 16, at: 7, n: 1 << 40}, {kind: kindRead, n: 1}, {kind: kindReady, tag: 3}, {kind: kindHello}} {
		f.Add(m.encode(new([messageSize]byte)))
	}
	f.Fuzz(func(t *testing.T, packet []byte) {
		m, ok := parse(packet)
		if !ok {
			return
		}
		request := (m.kind == kindWrite || m.kind == kindRead) && m.at >= 0 && m.at+m.n > m.at && m.n > 0 && m.tag < maxPiece
		if !request && (m.kind != kindReady || m.tag >= lanes) || !bytes.Equal(m.encode(new([messageSize]byte)), packet) {
			t.Errorf("took %x for %+v", packet, m)
		}
	})
}
