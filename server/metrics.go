package server

import (
	"time"

	"github.com/prometheus/client_golang/prometheus"
)

func (s *Server) updateKeysetMetrics() {
	keys, m := s.keeper.Current(), s.metrics
	if keys == nil {
		return
	}
	m.Revision.Set(float64(keys.Revision))
	cas, crosses := series{}, series{}
	for _, ca := range keys.Trusted() {
		cas[[2]string{string(ca.ID), string(ca.State)}] = ca.NotAfter()
	}
	for id, end := range keys.CrossedUntil(keys.Active(), s.env.Now()) {
		crosses[[2]string{string(id), string(keys.Get(id).State)}] = end
	}
	s.caSeries.replace(m.CAExpiry, cas)
	s.crossSeries.replace(m.CrossExpiry, crosses)
}

// series are dates, by a CA's ID and state.
type series map[[2]string]time.Time

// replace never resets the vector, so that no scrape finds it empty.
func (s *series) replace(vector *prometheus.GaugeVec, current series) {
	for labels, date := range current {
		vector.WithLabelValues(labels[:]...).Set(float64(date.Unix()))
	}
	for labels := range *s {
		if _, stays := current[labels]; !stays {
			vector.DeleteLabelValues(labels[:]...)
		}
	}
	*s = current
}
