package wire

// No node of a large job is sent every address. The nodes stand in rows, and each is told of its own row, its
// own column and node 0. It learns of another row when it first dials a node there, from the one in its own column.

var rowLength = 128

var methodRow = NewMethod[int, map[int]string]("wire.row")

// SetPeer takes another node's Addr. Calls made earlier wait for it, up to the peer timeout.
func (e *Endpoint) SetPeer(node int, addr string) {
	if e.checkNode(node) == nil && addr != "" {
		e.addrs[node-Supervisor].Store(&addr)
	}
}

// AddrsFor returns the addresses that a node needs in order to find the rest. It is for node 0, which has all.
func (e *Endpoint) AddrsFor(node int) map[int]string {
	return e.addrsWhere(func(other int) bool {
		return node == Supervisor || other == 0 || other/rowLength == node/rowLength || other%rowLength == node%rowLength
	})
}

// Join takes what AddrsFor returned for this node. From then on it can call any other.
func (e *Endpoint) Join(addrs map[int]string) {
	e.setPeers(addrs)
	e.joined.Store(true)
}

func (e *Endpoint) setPeers(addrs map[int]string) {
	for node, addr := range addrs {
		e.SetPeer(node, addr)
	}
}

func (e *Endpoint) addrsWhere(wanted func(node int) bool) map[int]string {
	addrs := map[int]string{}
	for node := range e.cfg.Nodes {
		if addr := e.addrs[node-Supervisor].Load(); addr != nil && wanted(node) {
			addrs[node] = *addr
		}
	}
	return addrs
}

// knows reports whether this node has a node's address, or can find it.
func (e *Endpoint) knows(node int) bool {
	return e.addrs[node-Supervisor].Load() != nil || node != Supervisor && e.joined.Load()
}

func (e *Endpoint) addrsOf(node int) []string {
	if addr := e.addrs[node-Supervisor].Load(); addr != nil {
		return splitAddrs(*addr)
	}
	return nil
}

func (e *Endpoint) serveRow(_, row int) (map[int]string, error) {
	return e.addrsWhere(func(node int) bool { return node/rowLength == row }), nil
}

// find asks for a node's address, and does not wait. The one that is asked may be dead, so each tick that the
// dial has waited brings in another: the node of this row that is in the right column, and then node 0.
func (e *Endpoint) find(node int, waited int64) {
	row, me := node/rowLength, e.cfg.Node
	for _, asked := range []int{row*rowLength + me%rowLength, me - me%rowLength + node%rowLength, 0} {
		if e.checkNode(asked) != nil || e.addrsOf(asked) == nil || e.Dead(asked) {
			continue
		}
		if _, busy := e.finding.LoadOrStore([2]int{asked, row}, nil); !busy {
			e.tasks.Go(func() {
				addrs, _ := methodRow.Call(e, asked, row) // the dial tries again
				e.setPeers(addrs)
				e.finding.Delete([2]int{asked, row})
			})
		}
		if waited--; waited < 0 {
			return
		}
	}
}
