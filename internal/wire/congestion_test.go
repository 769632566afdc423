package wire

import (
	"net"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"
)

func TestOnlyBBRIsReplaced(t *testing.T) {
	for given, want := range map[string]string{"bbr": "reno", "cubic": "cubic"} {
		t.Run(given, func(t *testing.T) {
			var got string
			var refused error
			config := net.ListenConfig{Control: func(network, addr string, socket syscall.RawConn) error {
				return socket.Control(func(fd uintptr) {
					refused = unix.SetsockoptString(int(fd), unix.IPPROTO_TCP, unix.TCP_CONGESTION, given)
					_ = unpaced(network, addr, socket) // what it did is read back
					got, _ = unix.GetsockoptString(int(fd), unix.IPPROTO_TCP, unix.TCP_CONGESTION)
				})
			}}
			config.SetMultipathTCP(false)
			port, err := config.Listen(t.Context(), "tcp", "127.0.0.1:0")
			if err != nil {
				t.Fatal(err)
			}
			defer port.Close()
			if refused != nil {
				t.Skipf("this kernel does not offer %s: %v", given, refused)
			}
			if got != want {
				t.Errorf("got %q, want %q", got, want)
			}
		})
	}
}
