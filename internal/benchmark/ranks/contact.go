package ranks

import (
	"errors"
	"fmt"
	"net"
	"os"

	"github.com/lexfs/lexfs/internal/benchmark/lattice"
)

// contact is what a rank needs to begin. It travels in a file, where other users cannot see the token,
// as words that rank.c can scan too.
type contact struct {
	addr, token string
	nodes       int
	shape       lattice.Shape
}

func (c contact) save(dir string) (path string, err error) {
	host, port, err := net.SplitHostPort(c.addr)
	if err != nil {
		return "", err
	}
	text := fmt.Sprintln(host, port, c.token, c.nodes, c.shape.Element, len(c.shape.Global), c.shape.RowDimensions())
	for d := range c.shape.Global {
		text += fmt.Sprintln(c.shape.Global[d], c.shape.Grid[d])
	}
	file, err := os.CreateTemp(dir, "contact-")
	if err != nil {
		return "", err
	}
	_, err = file.WriteString(text)
	return file.Name(), errors.Join(err, file.Close())
}

func loadContact(path string) (c contact, err error) {
	file, err := os.Open(path)
	if err != nil {
		return c, fmt.Errorf("%w; all nodes must see the benchmark's directory", err)
	}
	defer file.Close()
	var host, port string
	var dimensions, rowDimensions int
	_, err = fmt.Fscan(file, &host, &port, &c.token, &c.nodes, &c.shape.Element, &dimensions, &rowDimensions)
	for d := 0; d < dimensions && err == nil; d++ {
		var sites, parts int64
		_, err = fmt.Fscan(file, &sites, &parts)
		c.shape.Global, c.shape.Grid = append(c.shape.Global, sites), append(c.shape.Grid, parts)
	}
	if err != nil {
		return c, fmt.Errorf("%s: %w", path, err)
	}
	c.addr = net.JoinHostPort(host, port)
	return c, c.shape.Check()
}
