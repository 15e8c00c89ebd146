//! Reads fetched records from librdkafka's queues in batches. rdkafka reads only one message a call, at
//! several times the cost.

use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;
use std::time::Duration;

use rdkafka::bindings as c;
use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext};
use rdkafka::types::RDKafkaErrorCode as Code;

use crate::{Failure, Owned, c_string, codes, items, millis, string};

type Wake = Box<dyn Fn() + Send + Sync>;

/// A queue of fetched messages, read in batches.
pub struct Queue<C: ConsumerContext> {
    // Fields drop in order: the queue goes before its callback and its client.
    queue: Owned<c::rd_kafka_queue_t>,
    wake: Option<Box<Wake>>,
    _consumer: Arc<BaseConsumer<C>>,
}

impl<C: ConsumerContext> Queue<C> {
    /// Gives a partition a queue, and so a prefetch limit, of its own; call this before assigning
    /// it. One of librdkafka's threads calls `wake`, which must not block, when the queue stops
    /// being empty.
    pub fn of_partition(
        consumer: &Arc<BaseConsumer<C>>,
        topic: &str,
        partition: i32,
        wake: Wake,
    ) -> Result<Self, Failure> {
        unsafe extern "C" fn on_event(_: *mut c::rd_kafka_t, wake: *mut c_void) {
            // SAFETY: this is the box below, which lives until `Drop` has removed the callback.
            unsafe { (*wake.cast::<Wake>())() }
        }
        let (client, topic) = (consumer.client().native_ptr(), c_string(topic)?);
        // SAFETY: the client is alive, and `Self` keeps it so. `new` rules out a null queue.
        unsafe {
            // Creating a topic handle makes librdkafka ask for the topic's leaders now, instead of at its
            // next scan of all topics, up to a second later (confluentinc/librdkafka#694).
            let handle = c::rd_kafka_topic_new(client, topic.as_ptr(), ptr::null_mut());
            let _handle = Owned(handle, c::rd_kafka_topic_destroy);
            let mut this = Self::new(
                consumer,
                c::rd_kafka_queue_get_partition(client, topic.as_ptr(), partition),
            )?;
            let wake: *const Wake = &**this.wake.insert(Box::new(wake));
            c::rd_kafka_queue_forward(this.queue.0, ptr::null_mut());
            c::rd_kafka_queue_cb_event_enable(this.queue.0, Some(on_event), wake.cast_mut().cast());
            Ok(this)
        }
    }

    fn new(
        consumer: &Arc<BaseConsumer<C>>,
        queue: *mut c::rd_kafka_queue_t,
    ) -> Result<Self, Failure> {
        if queue.is_null() {
            return Err((Code::InvalidArgument, "the consumer has no such queue".into()));
        }
        Ok(Self {
            queue: Owned(queue, c::rd_kafka_queue_destroy),
            wake: None,
            _consumer: consumer.clone(),
        })
    }

    /// The number of entries in the queue. This includes those that `consume` discards, such as transaction
    /// markers and messages that were fetched before the partition was stopped or repositioned.
    pub fn length(&self) -> usize {
        // SAFETY: the queue is alive.
        unsafe { c::rd_kafka_queue_length(self.queue.0) }
    }

    /// Up to `limit` messages, waiting at most `timeout` for that many.
    pub fn consume(&self, limit: usize, timeout: Duration) -> Vec<Message<'_>> {
        if limit == 0 {
            return Vec::new();
        }
        let mut raw = Vec::with_capacity(limit);
        // SAFETY: librdkafka fills the first `count` of the `limit` places with messages that we own.
        unsafe {
            let count = c::rd_kafka_consume_batch_queue(
                self.queue.0,
                millis(timeout),
                raw.as_mut_ptr(),
                limit,
            );
            raw.set_len(count.try_into().unwrap_or(0));
        }
        raw.into_iter().map(|message| Message(message, std::marker::PhantomData)).collect()
    }
}

impl<C: ConsumerContext> Drop for Queue<C> {
    fn drop(&mut self) {
        if self.wake.is_some() {
            // SAFETY: the queue is alive. The callback runs under the queue's lock, which this call takes,
            // so no callback is running once it returns.
            unsafe { c::rd_kafka_queue_cb_event_enable(self.queue.0, None, ptr::null_mut()) }
        }
    }
}

/// A fetched record, or an event such as the end of its partition. It cannot outlive its queue.
pub struct Message<'q>(*mut c::rd_kafka_message_t, std::marker::PhantomData<&'q ()>);

impl Message<'_> {
    /// `None` for a record. Otherwise the code of an error or of the partition's end, which the payload
    /// describes.
    #[inline]
    pub fn event(&self) -> Option<Code> {
        // SAFETY: the message is not null, and is ours until `Drop`. A broker may send a code that the
        // bindings' enum lacks, so `err` is read as an `i32`, with no reference to the whole struct.
        let number = unsafe { (&raw const (*self.0).err).cast::<i32>().read() };
        (number != 0).then(|| codes::from_number(number))
    }

    /// The partition.
    #[inline]
    pub fn partition(&self) -> i32 {
        // SAFETY: the message is valid.
        unsafe { (*self.0).partition }
    }

    /// The record's offset; for the end of a partition, the next record's.
    #[inline]
    pub fn offset(&self) -> i64 {
        // SAFETY: the message is valid.
        unsafe { (*self.0).offset }
    }

    /// The key, unless it is null.
    #[inline]
    pub fn key(&self) -> Option<&[u8]> {
        // SAFETY: the bytes belong to the message.
        unsafe { items((*self.0).key.cast(), (*self.0).key_len) }
    }

    /// The value, unless it is null.
    #[inline]
    pub fn payload(&self) -> Option<&[u8]> {
        // SAFETY: the bytes belong to the message.
        unsafe { items((*self.0).payload.cast(), (*self.0).len) }
    }

    /// The timestamp, or -1.
    #[inline]
    pub fn timestamp(&self) -> i64 {
        // SAFETY: the message is valid, and the out-pointer for the timestamp's type may be null.
        unsafe { c::rd_kafka_message_timestamp(self.0, ptr::null_mut()) }
    }

    /// Passes each of a record's headers to `visit`, in order.
    #[inline]
    pub fn headers(&self, mut visit: impl FnMut(String, Option<&[u8]>)) -> Result<(), Code> {
        use c::rd_kafka_resp_err_t::{
            RD_KAFKA_RESP_ERR__NOENT as NONE, RD_KAFKA_RESP_ERR_NO_ERROR as OK,
        };
        if self.event().is_some() {
            return Ok(());
        }
        let (mut headers, mut name, mut value, mut length) =
            (ptr::null_mut(), ptr::null(), ptr::null(), 0);
        // SAFETY: the message is a record; its headers, their names and their values belong to it.
        unsafe {
            match c::rd_kafka_message_headers(self.0, &mut headers) {
                OK => {}
                NONE => return Ok(()),
                other => return Err(other.into()),
            }
            let mut index = 0;
            while c::rd_kafka_header_get_all(headers, index, &mut name, &mut value, &mut length)
                == OK
            {
                visit(string(name), items(value.cast(), length));
                index += 1;
            }
        }
        Ok(())
    }
}

impl Drop for Message<'_> {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: the message is ours alone.
        unsafe { c::rd_kafka_message_destroy(self.0) }
    }
}
