package wire

import (
	"syscall"

	"golang.org/x/sys/unix"
)

// unpaced takes a new socket off BBR, where that is the machine's default. BBR is made for long paths: it sets
// a timer for each few packets, and lets a burst start slowly. Any user may choose Reno in its place. Another
// default is the site's own choice, and stays. It must come before the connection, which would keep the timers.
func unpaced(_, _ string, socket syscall.RawConn) error {
	return socket.Control(func(fd uintptr) {
		if name, _ := unix.GetsockoptString(int(fd), unix.IPPROTO_TCP, unix.TCP_CONGESTION); name == "bbr" {
			_ = unix.SetsockoptString(int(fd), unix.IPPROTO_TCP, unix.TCP_CONGESTION, "reno") // BBR works too
		}
	})
}
